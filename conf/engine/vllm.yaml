# The flags are those of vLLM 0.36.0.
name: vllm
command: [vllm, serve, "{model}", --host, 127.0.0.1, --port, "{port}", --enable-prompt-tokens-details]
args: []
venv: null
# Without an address of its own, it finds one by opening a socket towards the internet.
env: {VLLM_NO_USAGE_STATS: 1, DO_NOT_TRACK: 1, VLLM_HOST_IP: 127.0.0.1, GLOO_SOCKET_IFNAME: lo}
dummy:
  weights: [--load-format, dummy]
  # Random weights would send every token to the same few experts.
  env: {VLLM_MOE_ROUTING_SIMULATION_STRATEGY: uniform_random}
  tokenizer: [--tokenizer, "{tokenizer}"]
shares_gpu: true
request: {model: "{served_name}"}
exact: {temperature: 0, ignore_eos: true}
salt: cache_salt
chat: true
scoring: vllm
knobs:
  block_reuse: {flags: {true: [--enable-prefix-caching], false: [--no-enable-prefix-caching]}, default: true}
  chunked_context: {flags: {true: [--enable-chunked-prefill], false: [--no-enable-chunked-prefill]}, default: true}
  # The nearest that it has to TensorRT-LLM's two: room kept free at admission, and attention's splits.
  scheduling: {flag: --watermark, values: {max_utilization: 0.0, no_evict: 0.1}, default: max_utilization}
  multi_block: {flag: --attention-config.flash_attn_max_num_splits_for_cuda_graph, values: {true: 32, false: 1}, default: true}
  custom_all_reduce: {flags: {true: [], false: [--disable-custom-all-reduce]}, default: true}
  max_batch_tokens: {flag: --max-num-batched-tokens}
  max_requests: {flag: --max-num-seqs}
  max_length: {flag: --max-model-len}
  memory_fraction: {flag: --gpu-memory-utilization}
  kv_cache_bytes: {flag: --kv-cache-memory-bytes}
  kv_dtype: {flag: --kv-cache-dtype, lossy: 0.05}
  tp: {flag: --tensor-parallel-size, default: 1}
  expert_parallel: {flag: --enable-expert-parallel}
  moe_backend: {flag: --moe-backend}
  moe_table: {env: VLLM_TUNED_CONFIG_FOLDER, loaded: "Using configuration from {value}/"}
constraints:
  # Unchunked, the longest prompt must fit one batch.
  - chunked_context != false or not max_batch_tokens or max_batch_tokens >= (max_length if max_length else model_length)
space:
  knobs:
    block_reuse: [true, false]
    chunked_context: [true, false]
    scheduling: [max_utilization, no_evict]
    multi_block: [true, false]
    custom_all_reduce: [true, false]
  hints: [custom_all_reduce or tp > 1]
# What `kexp tune` tries, the most promising first. docs/reference/tune.md explains the keys.
levers:
  compiled:
    flags: [--no-enforce-eager]
    when: gpu and given.enforce_eager
    why: the model is compiled, and runs as CUDA graphs
  fp8_weights:
    group: weights
    flags: [--quantization, fp8]
    when: hardware.capability >= 89 and not quantized and release < [0, 27]
    lossy: 0.05
    why: &fp8 the weights are rounded to 8 bits as they load, so each step reads half as much
  fp8_per_tensor:  # the name of the same in later releases
    group: weights
    flags: [--quantization, fp8_per_tensor]
    when: hardware.capability >= 89 and not quantized and release >= [0, 27]
    lossy: 0.05
    why: *fp8
  fp8_cache:
    flags: [--kv-cache-dtype, fp8]
    when: hardware.capability >= 89 and not given.kv_cache_dtype
    lossy: 0.05
    why: keys and values are kept in 8 bits, so attention reads half as much
  short_steps:
    group: step_size
    flags: [--max-num-batched-tokens, "{value}"]
    values: [1024, 2048, 512]
    when: latency and not given.no_enable_chunked_prefill
    live: max_num_scheduled_tokens
    why: a step takes at most {value} tokens, so a long prompt holds up the other streams for less time
  lora_stream:
    env: {VLLM_LORA_ENABLE_DUAL_STREAM: 1}
    when: gpu and given.enable_lora and not (moe or given.fully_sharded_loras) and release >= [0, 24]
    why: the adapters run on a second CUDA stream, beside the layers that they adapt
  draft:
    group: speculation
    flags: [--speculative-config, '{"model": "{value}", "num_speculative_tokens": 3}']
    values: []
    when: real and not given.speculative_config
    why: "{value} drafts 3 tokens, and one step checks them"
  mtp:
    group: speculation
    flags: [--speculative-config, '{"method": "mtp", "num_speculative_tokens": {value}}']
    values: [1, 3]
    when: real and mtp and not given.speculative_config
    why: the model's own head drafts {value} ahead, and one step checks the draft
  ngram:
    group: speculation
    flags: [--speculative-config, '{"method": "ngram", "num_speculative_tokens": {value}, "prompt_lookup_min": 2, "prompt_lookup_max": 4}']
    values: [5, 2]
    when: real and streams <= 32 and not given.speculative_config
    why: "{value} tokens are drafted from earlier text, and one step checks them"
  replicas:
    flags: [--tensor-parallel-size, 1, --data-parallel-size, "{tp}"]
    when: tp > 1 and not given.data_parallel_size
    why: each GPU has its own requests, so attention needs no all-reduce
  whole_experts:
    flags: [--enable-expert-parallel]
    when: moe and tp > 1
    why: each GPU has whole experts
  stream_interval:
    flags: [--stream-interval, "{value}"]
    values: [8]
    when: streams >= 128 and release >= [0, 11, 2]
    why: a stream gets {value} tokens at a time, which spares the API server
  api_servers:
    flags: [--api-server-count, "{value}"]
    values: [4]
    when: streams >= 128 and not given.enable_lora
    why: "{value} processes share the HTTP and the tokenizing"
  attention:
    flags: [--attention-backend, "{value}"]
    values: [FLASHINFER, TRITON_ATTN]
    when: 80 <= hardware.capability < 100 and not (mla or given.attention_config) and release >= [0, 20]
    why: &attention attention runs on the kernels of {value}
  blackwell_attention:
    flags: [--attention-backend, "{value}"]
    values: [FLASH_ATTN, TRITON_ATTN]
    when: hardware.capability >= 100 and not (mla or given.attention_config) and release >= [0, 20]
    why: *attention
  latent_attention:
    flags: [--attention-backend, "{value}"]
    values: [FLASHMLA]
    when: hardware.capability == 90 and mla and not given.attention_config and release >= [0, 20]
    why: *attention
  blackwell_latent_attention:
    flags: [--attention-backend, "{value}"]
    values: [CUTLASS_MLA]
    when: 100 <= hardware.capability < 110 and mla and not given.attention_config and release >= [0, 20]
    why: *attention
  triton_experts:
    group: experts
    flags: [--moe-backend, triton]
    when: gpu and moe and not triton_experts and release >= [0, 20]
    why: the experts run on Triton's kernels, which read a table
  experts:
    flags: [--moe-backend, "{value}"]
    values: [flashinfer_cutlass]
    when: gpu and moe and release >= [0, 20]
    why: the experts run on the kernels of {value}
  fine_graphs:
    group: graphs
    flags: [--performance-mode, interactivity]
    when: gpu and 2 < streams <= 32 and not given.compilation_config and release >= [0, 20]
    why: every batch of up to 32 has a CUDA graph of its own size, and so no padding
  large_graphs:
    group: graphs
    flags: [--max-cudagraph-capture-size, "{value}"]
    values: [2048]
    when: gpu and streams > 32 and not given.compilation_config and release >= [0, 11, 2]
    why: steps of up to {value} tokens run as CUDA graphs
  long_steps:
    group: step_size
    flags: [--max-num-batched-tokens, "{value}"]
    values: [16384, 2048]
    when: streams > 1 and not (latency or given.no_enable_chunked_prefill)
    why: a step takes up to {value} tokens
  request_limit:
    flags: [--max-num-seqs, "{streams}"]
    # vLLM's default is 1,024 on a GPU of 70 GB or more, other than an A100.
    when: (given.max_num_seqs or (1024 if hardware.memory_gb >= 70 and hardware.capability != 80 else 256)) < streams
    why: all {streams} streams can run at once
  cache_memory:
    flags: [--gpu-memory-utilization, 0.95]
    when: gpu and streams >= 128 and not (given.gpu_memory_utilization or given.kv_cache_memory_bytes)
    why: the cache gets more of the GPU's memory, so fewer requests wait for it
