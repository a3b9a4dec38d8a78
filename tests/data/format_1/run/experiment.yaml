seed: 0
budget:
  configs: null
  seconds: null
incumbent: null
warm_start: null
replay: few.csv
check:
  rtol: null
  atol: null
timing:
  cache: cold
timeout:
  compile_s: 120
  run_s: 30
compile:
  workers: null
lookup: {}
out: run
fresh: false
dry_run: false
tracking:
  enabled: true
hardware:
  name: h100
  device_name: NVIDIA H100 80GB HBM3
  capability: 90
  shared_memory: 232448
  sms: 132
  memory_gb: 80
  bandwidth_tb_s: 3.35
  tflops: 989
strategy:
  name: grid
model:
  name: mixtral_8x7b
  dtype: bf16
  hidden_size: 4096
  heads: 32
  moe:
    experts: 8
    topk: 2
    intermediate_size: 14336
  tp: 4
  ep: 1
kernel:
  name: fused_moe
  source: kexp.kernels.fused_moe
  needs: moe
  dtype: bf16
  routing: uniform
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
    // 10 == 9 and BLOCK_SIZE_M >= 64 else num_stages - 1) <= hardware.shared_memory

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
