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
  name: index_select
  source: kexp.kernels.graph_ops
  needs: nothing
  operator: index_select
  dim: 0
  input_shape:
  - 256
  - 16
  index_size: 1024
  indices: uniform
  sorted: false
  choices:
    indices:
    - uniform
    - power_law
    sorted:
    - false
    - true
space:
  knobs:
    BLOCK: pow2 256..8192
    COLUMNS: pow2 16..128
    num_warps:
    - 2
    - 4
    - 8
  hints:
  - BLOCK <= 32 * 32 * num_warps
  default:
    BLOCK: 1024
    COLUMNS: 32
    num_warps: 4
