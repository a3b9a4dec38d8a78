# A tiny model with random weights, on the CPU: it needs no GPU and no download.
hardware: cpu
engine: transformers
model: {config: models/tiny_llama}
workload: {samples: 16, input_len: 320, shared_prefix: 288, output_len: 8, warmup: 2}
cases: {concurrency: [4]}
space:
  knobs: {block_reuse: [false, true], max_batch_tokens: [512, 128], page_size: [32]}
objective:
  metric: tokens_per_s
  limits: [ttft_p99_ms < 10000]
