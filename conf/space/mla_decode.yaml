# The incumbent depends on the case, so it is the kernel file's default().
runtime: [stage1.NUM_KV_SPLITS, stage1.PER_SM]
branches:
  kernel_kind:
    v2_tc:
      knobs:
        stage1:
          BLOCK_N: [16, 32, 64, 128]
          BLOCK_DIM: [128, 256, 512]
          BLOCK_H: [16, 32, 64]
          NUM_KV_SPLITS: &splits [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256]
          num_warps: [4, 8]
          # The page's number is loaded a step ahead of its keys, so it takes two stages to add a buffer of keys.
          num_stages: [2, 5, 7]
        stage2: &merge {num_warps: [4], num_stages: [2]}
      hints:
        - stage1.BLOCK_H <= max(16, next_pow2(QH // KVH))
        - stage1.BLOCK_DIM <= max(128, next_pow2(VD))
        # The result's tile must fit the registers, and the queries and the buffers of keys shared memory.
        - stage1.BLOCK_H * min(stage1.BLOCK_DIM, VD) <= 128 * 32 * stage1.num_warps
        - >
          2 * (stage1.BLOCK_H * QKD + stage1.BLOCK_N * (QKD + (stage1.BLOCK_DIM if stage1.BLOCK_DIM < VD else 0))
          * (stage1.num_stages // 2 + (stage1.BLOCK_H >= 64))) <= hardware.shared_memory
        # Splitting the columns repeats the scores, which pays only where the GPU is short of work.
        - stage1.BLOCK_DIM >= VD or batch * QH * kv_len <= 2 ** 22
        # From half a program to three for each of some 132 multiprocessors; or as near as the case can come.
        - >
          stage1.NUM_KV_SPLITS == fixed_splits if fixed_splits else
          (stage1.NUM_KV_SPLITS == 1 or stage1.NUM_KV_SPLITS * stage1.BLOCK_N <= kv_len
          and batch * cdiv(QH, stage1.BLOCK_H) * cdiv(VD, stage1.BLOCK_DIM) * stage1.NUM_KV_SPLITS <= 400)
          and (4 * stage1.NUM_KV_SPLITS * stage1.BLOCK_N > kv_len
          or batch * cdiv(QH, stage1.BLOCK_H) * cdiv(VD, stage1.BLOCK_DIM) * stage1.NUM_KV_SPLITS > 66)
    balanced_tc:
      knobs:
        stage1:
          BLOCK_N: [32, 64, 128]
          BLOCK_H: [16, 32, 64]
          PER_SM: [1, 2, 3]
          num_warps: [4, 8]
          num_stages: [2, 5, 7]
        stage2: *merge
      hints:
        # One sequence has nothing to be balanced against, and a reader that fixes the splits knows no such kind.
        - batch > 1 and not fixed_splits
        - stage1.BLOCK_H <= max(16, next_pow2(QH // KVH))
        - stage1.BLOCK_H * VD <= 128 * 32 * stage1.num_warps
        # All of a multiprocessor's programs must be on it at once, or the last would run alone.
        - >
          2 * QKD * (stage1.BLOCK_H + stage1.BLOCK_N * (stage1.num_stages // 2 + (stage1.BLOCK_H >= 64)))
          * stage1.PER_SM <= hardware.shared_memory
    balanced_wgmma:
      knobs:
        stage1: {BLOCK_N: [32, 64]}
        stage2: *merge
      constraints:
        # The interpreter cannot run Gluon.
        - hardware.vendor == 'nvidia' and hardware.capability == 90 and hardware.name != 'cpu'
        - QKD == 576 and VD == 512 and cache_dtype == dtype and page_size % stage1.BLOCK_N == 0
      hints:
        - not fixed_splits and QH // KVH > 16
        # Small blocks are a quarter slower, and serve only pages that large ones do not divide.
        - stage1.BLOCK_N == 64 or page_size % 64 != 0
    # The other kinds read the keys once a head, or cannot split a sequence. They can win only on little work.
    v2:
      knobs:
        stage1: {BLOCK_N: [16, 32], NUM_KV_SPLITS: *splits, num_warps: [4, 8], num_stages: [2]}
        stage2: *merge
      hints:
        - &little_work batch * QH * kv_len <= 2 ** 18
        - >
          stage1.NUM_KV_SPLITS == fixed_splits if fixed_splits else
          stage1.NUM_KV_SPLITS == min(next_pow2(cdiv(512, batch * QH)), next_pow2(cdiv(kv_len, stage1.BLOCK_N)), 256)
    v1_2stages_tc:
      knobs: &v1
        stage1: {BLOCK_N: [16, 32], num_warps: [4], num_stages: [2]}
        stage2: {BLOCK_N: [64, 256], num_warps: [4], num_stages: [5]}
      hints: [kv_len <= 4096]
    v1_2stages:
      knobs: *v1
      hints: [*little_work]
# Made by benchmarks/make_seeds.py, from H100 runs of DeepSeek V3 at TP1 and TP8 on ragged lengths.
seeds:
  - {kernel_kind: v2_tc, stage1: {BLOCK_N: 64, BLOCK_DIM: 512, BLOCK_H: 16, num_warps: 4, num_stages: 2}, stage2: {num_warps: 4, num_stages: 2}}
  - {kernel_kind: balanced_wgmma, stage1: {BLOCK_N: 64}, stage2: {num_warps: 4, num_stages: 2}}
  - {kernel_kind: balanced_tc, stage1: {BLOCK_N: 32, BLOCK_H: 16, num_warps: 4, num_stages: 5}, stage2: {num_warps: 4, num_stages: 2}}
  - {kernel_kind: v2_tc, stage1: {BLOCK_N: 64, BLOCK_DIM: 512, BLOCK_H: 64, num_warps: 8, num_stages: 2}, stage2: {num_warps: 4, num_stages: 2}}
  - {kernel_kind: v2_tc, stage1: {BLOCK_N: 16, BLOCK_DIM: 512, BLOCK_H: 16, num_warps: 4, num_stages: 2}, stage2: {num_warps: 4, num_stages: 2}}
  - {kernel_kind: v2_tc, stage1: {BLOCK_N: 64, BLOCK_DIM: 512, BLOCK_H: 16, num_warps: 8, num_stages: 5}, stage2: {num_warps: 4, num_stages: 2}}
  - {kernel_kind: v2_tc, stage1: {BLOCK_N: 32, BLOCK_DIM: 512, BLOCK_H: 16, num_warps: 4, num_stages: 7}, stage2: {num_warps: 4, num_stages: 2}}
  - {kernel_kind: v2_tc, stage1: {BLOCK_N: 128, BLOCK_DIM: 512, BLOCK_H: 16, num_warps: 8, num_stages: 2}, stage2: {num_warps: 4, num_stages: 2}}
  - {kernel_kind: v2_tc, stage1: {BLOCK_N: 128, BLOCK_DIM: 512, BLOCK_H: 32, num_warps: 8, num_stages: 2}, stage2: {num_warps: 4, num_stages: 2}}
  - {kernel_kind: v2_tc, stage1: {BLOCK_N: 64, BLOCK_DIM: 512, BLOCK_H: 16, num_warps: 8, num_stages: 2}, stage2: {num_warps: 4, num_stages: 2}}
  - {kernel_kind: balanced_tc, stage1: {BLOCK_N: 64, BLOCK_H: 16, num_warps: 8, num_stages: 5}, stage2: {num_warps: 4, num_stages: 2}}
  - {kernel_kind: balanced_tc, stage1: {BLOCK_N: 64, BLOCK_H: 64, num_warps: 8, num_stages: 2}, stage2: {num_warps: 4, num_stages: 2}}
  - {kernel_kind: v2_tc, stage1: {BLOCK_N: 16, BLOCK_DIM: 512, BLOCK_H: 16, num_warps: 4, num_stages: 5}, stage2: {num_warps: 4, num_stages: 2}}
  - {kernel_kind: v2_tc, stage1: {BLOCK_N: 128, BLOCK_DIM: 512, BLOCK_H: 16, num_warps: 4, num_stages: 2}, stage2: {num_warps: 4, num_stages: 2}}
  - {kernel_kind: v2_tc, stage1: {BLOCK_N: 64, BLOCK_DIM: 512, BLOCK_H: 32, num_warps: 4, num_stages: 5}, stage2: {num_warps: 4, num_stages: 2}}
  - {kernel_kind: balanced_tc, stage1: {BLOCK_N: 32, BLOCK_H: 16, num_warps: 4, num_stages: 2}, stage2: {num_warps: 4, num_stages: 2}}
