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
  name: mla_decode
  source: kexp.kernels.mla_decode
  needs: mla
  dtype: fp16
  cache_dtype: fp16
  page_size: 64
  ragged: false
  fixed_splits: null
  choices:
    dtype:
    - bf16
    - fp16
    cache_dtype:
    - bf16
    - fp16
    - fp8
    ragged:
    - false
    - true
space:
  runtime:
  - stage1.NUM_KV_SPLITS
  branches:
    kernel_kind:
      v2_tc:
        knobs:
          stage1:
            BLOCK_N:
            - 16
            - 32
            - 64
            - 128
            BLOCK_DIM:
            - 128
            - 256
            - 512
            BLOCK_H:
            - 16
            - 32
            - 64
            NUM_KV_SPLITS:
            - 1
            - 2
            - 3
            - 4
            - 6
            - 8
            - 12
            - 16
            - 24
            - 32
            - 48
            - 64
            - 128
            - 256
            num_warps:
            - 4
            - 8
            num_stages:
            - 2
            - 5
            - 7
          stage2:
            num_warps:
            - 4
            num_stages:
            - 2
        hints:
        - stage1.BLOCK_H <= max(16, next_pow2(QH // KVH))
        - stage1.BLOCK_DIM <= max(128, next_pow2(VD))
        - stage1.BLOCK_H * min(stage1.BLOCK_DIM, VD) <= 128 * 32 * stage1.num_warps
        - '2 * (stage1.BLOCK_H * QKD + stage1.BLOCK_N * (QKD + (stage1.BLOCK_DIM if
          stage1.BLOCK_DIM < VD else 0)) * (stage1.num_stages // 2 + (stage1.BLOCK_H
          >= 64))) <= hardware.shared_memory

          '
        - stage1.BLOCK_DIM >= VD or batch * QH * kv_len <= 2 ** 22
        - 'stage1.NUM_KV_SPLITS == fixed_splits if fixed_splits else (stage1.NUM_KV_SPLITS
          == 1 or stage1.NUM_KV_SPLITS * stage1.BLOCK_N <= kv_len and batch * cdiv(QH,
          stage1.BLOCK_H) * cdiv(VD, stage1.BLOCK_DIM) * stage1.NUM_KV_SPLITS <= 400)
          and (4 * stage1.NUM_KV_SPLITS * stage1.BLOCK_N > kv_len or batch * cdiv(QH,
          stage1.BLOCK_H) * cdiv(VD, stage1.BLOCK_DIM) * stage1.NUM_KV_SPLITS > 66)

          '
      v2:
        knobs:
          stage1:
            BLOCK_N:
            - 16
            - 32
            NUM_KV_SPLITS:
            - 1
            - 2
            - 3
            - 4
            - 6
            - 8
            - 12
            - 16
            - 24
            - 32
            - 48
            - 64
            - 128
            - 256
            num_warps:
            - 4
            - 8
            num_stages:
            - 2
          stage2:
            num_warps:
            - 4
            num_stages:
            - 2
        hints:
        - batch * QH * kv_len <= 2 ** 18
        - 'stage1.NUM_KV_SPLITS == fixed_splits if fixed_splits else stage1.NUM_KV_SPLITS
          == min(next_pow2(cdiv(512, batch * QH)), next_pow2(cdiv(kv_len, stage1.BLOCK_N)),
          256)

          '
      v1_2stages_tc:
        knobs:
          stage1:
            BLOCK_N:
            - 16
            - 32
            num_warps:
            - 4
            num_stages:
            - 2
          stage2:
            BLOCK_N:
            - 64
            - 256
            num_warps:
            - 4
            num_stages:
            - 5
        hints:
        - kv_len <= 4096
      v1_2stages:
        knobs:
          stage1:
            BLOCK_N:
            - 16
            - 32
            num_warps:
            - 4
            num_stages:
            - 2
          stage2:
            BLOCK_N:
            - 64
            - 256
            num_warps:
            - 4
            num_stages:
            - 5
        hints:
        - batch * QH * kv_len <= 2 ** 18
cases:
  batch:
  - 1
  - 8
  - 32
  - 128
  kv_len:
  - 1024
  - 4096
  - 16384
