# From the documentation of TensorRT-LLM 1.x.
name: tensorrt_llm
command: [trtllm-serve, "{model}", --host, 127.0.0.1, --port, "{port}", --extra_llm_api_options, "{options}"]
args: []
venv: null
request: {model: "{model}", temperature: 0, ignore_eos: true}
knobs:
  block_reuse: {option: kv_cache_config.enable_block_reuse}
  chunked_context: {option: enable_chunked_prefill}
  scheduling:
    option: scheduler_config.capacity_scheduler_policy
    values: {no_evict: GUARANTEED_NO_EVICT, max_utilization: MAX_UTILIZATION}
  # Only its TensorRT back end has this, and the default is PyTorch, so it is not in the space.
  multi_block: {option: extended_runtime_perf_knob_config.multi_block_mode}
  custom_all_reduce: {option: allreduce_strategy, values: {true: null, false: NCCL}}
  backend: {flag: --backend}
  max_batch_tokens: {flag: --max_num_tokens}
  max_requests: {flag: --max_batch_size}
  max_length: {flag: --max_seq_len}
  memory_fraction: {option: kv_cache_config.free_gpu_memory_fraction}
  kv_dtype: {option: kv_cache_config.dtype}
  tp: {flag: --tp_size}
  ep: {flag: --ep_size}
  moe_backend: {option: moe_config.backend}
space:
  knobs:
    block_reuse: [true, false]
    chunked_context: [false, true]
    scheduling: [no_evict, max_utilization]
    custom_all_reduce: [true, false]
  constraints: [custom_all_reduce or tp > 1]
