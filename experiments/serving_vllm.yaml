# vLLM on a Llama of 1.2 billion random weights. Each server takes a fifth of the GPU, so the finalists stay up together.
engine:
  name: vllm
  args: [
    --max-model-len, 4096, --max-num-seqs, 128, --gpu-memory-utilization, 0.2,
    --compilation-config, {mode: 0, cudagraph_mode: FULL_DECODE_ONLY, cudagraph_capture_sizes: [1, 8, 16, 32]},
  ]
model: {config: models/llama_1b}
workload: {samples: 128, input_len: 2304, shared_prefix: 2048, output_len: 32}
cases: {concurrency: [8, 32]}
strategy: grid
space:
  knobs: {block_reuse: [false, true], max_batch_tokens: [8192, 2048]}
