# A Llama of 1.2 billion random weights, so it needs a GPU but no download. All requests share 1,024 tokens.
engine: transformers
model: {config: models/llama_1b}
workload: {samples: 32, input_len: 1152, shared_prefix: 1024, output_len: 16, warmup: 4}
cases: {concurrency: [8]}
space:
  knobs: {block_reuse: [false, true], max_batch_tokens: [8192, 2048], scheduler: [fifo, prefill_first], num_blocks: [512]}
