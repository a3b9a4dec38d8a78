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
  name: grouped_gemm
  source: kexp.kernels.grouped_gemm
  needs: moe
  mode: forward
  dtype: fp16
  permute_x: false
  permute_y: false
  routing: uniform
  routing_file: null
  draws: 2
  choices:
    mode:
    - forward
    - dX
    - dW
    - backward
    dtype:
    - bf16
    - fp16
    permute_x:
    - false
    - true
    permute_y:
    - false
    - true
    routing:
    - uniform
    - skewed
    product:
    - forward
    - dX
    - dW
    gemm:
    - up
    - down
  _products:
    backward:
    - dX
    - dW
space:
  knobs:
    BLOCK_SIZE_M: pow2 16..256
    BLOCK_SIZE_N: pow2 64..256
    BLOCK_SIZE_K: pow2 64..256
    num_warps:
    - 4
    - 8
    num_stages: 2..7
    use_tma_load_x:
    - false
    - true
    use_tma_load_w:
    - false
    - true
    use_tma_load_dy:
    - false
    - true
    use_tma_store:
    - false
    - true
    flatten:
    - false
    - true
    programs_per_sm:
    - 0
    - 1
    - 2
    gather_first:
    - false
    - true
  runtime:
  - programs_per_sm
  constraints:
  - not (permute_x and permute_y)
  - gather_first or not (use_tma_load_x and permute_x and product != 'dX')
  - gather_first or not (use_tma_load_dy and permute_y and product != 'forward')
  - not (use_tma_store and (permute_y and product == 'forward' or permute_x and product
    == 'dX'))
  - 'not (use_tma_load_x or use_tma_load_w or use_tma_load_dy or use_tma_store) or
    hardware.vendor == ''nvidia'' and hardware.capability >= 90 and N % 8 == 0 and
    K % 8 == 0

    '
  hints:
  - not (use_tma_load_x and mode == 'dX' or use_tma_load_w and mode == 'dW' or use_tma_load_dy
    and mode == 'forward')
  - not flatten or programs_per_sm > 0
  - not gather_first or product == 'dW' and (permute_x or permute_y) and use_tma_load_x
    and use_tma_load_dy
  - 'product != ''dW'' or hardware.capability != 90 or N % 8 != 0 or K % 8 != 0 or
    BLOCK_SIZE_M <= 64 and BLOCK_SIZE_N * BLOCK_SIZE_K >= 128 * 128 and ((use_tma_load_x
    or permute_x) and (use_tma_load_dy or permute_y) or BLOCK_SIZE_M == 16 and not
    (use_tma_load_x or use_tma_load_dy))

    '
  - 'BLOCK_SIZE_M * BLOCK_SIZE_N * BLOCK_SIZE_K <= 128 * 32 * num_warps * (BLOCK_SIZE_K
    if product == ''forward'' else BLOCK_SIZE_N if product == ''dX'' else BLOCK_SIZE_M)

    '
  - '2 * (cdiv(num_stages, 2) if product == ''dW'' and (permute_x or permute_y) and
    not gather_first else num_stages - (BLOCK_SIZE_M < 64 and product != ''dW'' or
    hardware.capability != 90)) * (BLOCK_SIZE_K * (BLOCK_SIZE_M + BLOCK_SIZE_N) if
    product == ''forward'' else BLOCK_SIZE_N * (BLOCK_SIZE_M + BLOCK_SIZE_K) if product
    == ''dX'' else BLOCK_SIZE_M * (BLOCK_SIZE_N + BLOCK_SIZE_K)) <= hardware.shared_memory

    '
cases:
  product: forward
  gemm:
  - up
  - down
  M:
  - 16
  - 1024
  - 8192
