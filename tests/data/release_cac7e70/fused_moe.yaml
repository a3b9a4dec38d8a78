seed: 0
budget:
  configs: null
  seconds: null
incumbent: null
warm_start: null
retime: null
replay: null
workload: null
objective: null
profile: null
deployment:
  gpus: null
  nodes: null
  manifest: null
  order: null
  precisions: []
  kv_tokens: null
  lora: false
  stripped: false
  allow_low_memory: false
  force: false
check:
  rtol: null
  atol: null
timing:
  cache: cold
  warmup_rounds: 0
  rounds: null
  repeats: 1
  average: median
  clock_mhz: null
timeout:
  compile_s: 120
  run_s: 30
  start_s: 600
compile:
  workers: null
lookup: {}
out: null
fresh: false
dry_run: false
parallel: 1
tracking:
  enabled: true
hardware:
  name: cpu
  capability: 90
  shared_memory: 232448
  sms: 132
  memory_gb: 80
strategy:
  name: guided
engine: {}
model:
  name: tiny
  dtype: fp16
  hidden_size: 64
  heads: 4
  moe:
    experts: 4
    topk: 2
    intermediate_size: 64
  mla:
    kv_lora_rank: 32
    qk_rope_head_dim: 16
  size:
    billions: 0.0001
    cached_layers: 2
  tp: 1
  ep: 1
kernel:
  name: fused_moe
  source: kexp.kernels.fused_moe
  needs: moe
  dtype: fp16
  routing: uniform
  routing_file: null
  draws: 4
  choices:
    dtype:
    - bf16
    - fp16
    routing:
    - uniform
    - skewed
space:
  knobs:
    BLOCK_SIZE_M: pow2 16..256
    BLOCK_SIZE_N: pow2 32..256
    BLOCK_SIZE_K: pow2 64..256
    GROUP_SIZE_M:
    - 1
    - 16
    - 32
    - 64
    num_warps:
    - 4
    - 8
    num_stages: 2..5
  constraints:
  - '(BLOCK_SIZE_M + BLOCK_SIZE_N) * BLOCK_SIZE_K * 2 * (num_stages if hardware.capability
    == 90 and BLOCK_SIZE_M >= 64 else num_stages - 1) <= hardware.shared_memory

    '
cases:
  M:
  - 1
  - 2
  - 4
  - 8
  - 16
  - 24
  - 32
  - 48
  - 64
  - 96
  - 128
  - 256
  - 512
  - 1024
  - 1536
  - 2048
  - 3072
  - 4096
