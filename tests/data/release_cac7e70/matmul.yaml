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
  name: matmul
  source: kexp.kernels.matmul
  needs: nothing
  dtype: fp16
  'N': 64
  K: 64
  choices:
    dtype:
    - bf16
    - fp16
space:
  knobs:
    BLOCK_M: pow2 16..256
    BLOCK_N: pow2 32..256
    BLOCK_K: pow2 32..256
    GROUP_M:
    - 1
    - 8
    num_warps:
    - 4
    - 8
    num_stages: 2..6
  constraints:
  - '(BLOCK_M + BLOCK_N) * BLOCK_K * 2 * (num_stages if hardware.capability == 90
    and BLOCK_M >= 64 else num_stages - 1) <= hardware.shared_memory

    '
  - BLOCK_M * BLOCK_N <= 128 * 32 * num_warps
  default:
    BLOCK_M: 128
    BLOCK_N: 128
    BLOCK_K: 64
    GROUP_M: 8
    num_warps: 4
    num_stages: 3
cases:
  M:
  - 1
  - 16
  - 64
  - 256
  - 1024
  - 4096
