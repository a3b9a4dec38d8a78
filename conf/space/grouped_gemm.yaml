# M counts rows, and N and K are the weights' dimensions. Forward sums over K, dX over N and dW over M.
# The incumbent depends on the case, so it is the kernel file's default().
knobs:
  BLOCK_SIZE_M: pow2 16..256
  BLOCK_SIZE_N: pow2 64..256
  BLOCK_SIZE_K: pow2 64..256
  num_warps: [4, 8]
  num_stages: 2..7
  use_tma_load_x: [false, true]
  use_tma_load_w: [false, true]
  use_tma_load_dy: [false, true]
  use_tma_store: [false, true]
  flatten: [false, true]
  programs_per_sm: [0, 1, 2]
  gather_first: [false, true]
runtime: [programs_per_sm]
constraints:
  - not (permute_x and permute_y)
  # TMA moves whole tiles, so it cannot gather or scatter.
  - gather_first or not (use_tma_load_x and permute_x and product != 'dX')
  - gather_first or not (use_tma_load_dy and permute_y and product != 'forward')
  - not (use_tma_store and (permute_y and product == 'forward' or permute_x and product == 'dX'))
  # It came with Hopper, and needs rows of whole 16 bytes.
  - >
    not (use_tma_load_x or use_tma_load_w or use_tma_load_dy or use_tma_store)
    or hardware.vendor == 'nvidia' and hardware.capability >= 90 and N % 8 == 0 and K % 8 == 0
hints:
  # A knob that no product of the mode has.
  - not (use_tma_load_x and mode == 'dX' or use_tma_load_w and mode == 'dW' or use_tma_load_dy and mode == 'forward')
  # Flattening needs several tiles a program.
  - not flatten or programs_per_sm > 0
  # A copy pays only in dW, which gathers at every step of its sum, and only by letting TMA load both operands.
  - not gather_first or product == 'dW' and (permute_x or permute_y) and use_tma_load_x and use_tma_load_dy
  # On Hopper, dW gains nothing from long steps or small tiles, and plain loads keep up only at the shortest step.
  - >
    product != 'dW' or hardware.capability != 90 or N % 8 != 0 or K % 8 != 0
    or BLOCK_SIZE_M <= 64 and BLOCK_SIZE_N * BLOCK_SIZE_K >= 128 * 128
    and ((use_tma_load_x or permute_x) and (use_tma_load_dy or permute_y)
    or BLOCK_SIZE_M == 16 and not (use_tma_load_x or use_tma_load_dy))
  # The accumulator must fit the registers, and the operands' tiles shared memory. Where dW gathers, a row's number
  # is loaded a step ahead of the row, so it takes two stages to add a buffer.
  - >
    BLOCK_SIZE_M * BLOCK_SIZE_N * BLOCK_SIZE_K <= 128 * 32 * num_warps
    * (BLOCK_SIZE_K if product == 'forward' else BLOCK_SIZE_N if product == 'dX' else BLOCK_SIZE_M)
  - >
    2 * (cdiv(num_stages, 2) if product == 'dW' and (permute_x or permute_y) and not gather_first
    else num_stages - (BLOCK_SIZE_M < 64 and product != 'dW' or hardware.capability != 90))
    * (BLOCK_SIZE_K * (BLOCK_SIZE_M + BLOCK_SIZE_N) if product == 'forward'
    else BLOCK_SIZE_N * (BLOCK_SIZE_M + BLOCK_SIZE_K) if product == 'dX'
    else BLOCK_SIZE_M * (BLOCK_SIZE_N + BLOCK_SIZE_K)) <= hardware.shared_memory
# Made by benchmarks/make_seeds.py, from H100 runs of Qwen3 30B.
seeds:
  - when: mode == 'forward'
    configs:
      - {BLOCK_SIZE_M: 128, BLOCK_SIZE_N: 256, BLOCK_SIZE_K: 64, num_warps: 8, num_stages: 4, use_tma_load_x: true, use_tma_load_w: false, use_tma_load_dy: false, use_tma_store: false, flatten: true, gather_first: false}
      - {BLOCK_SIZE_M: 32, BLOCK_SIZE_N: 128, BLOCK_SIZE_K: 128, num_warps: 4, num_stages: 3, use_tma_load_x: true, use_tma_load_w: true, use_tma_load_dy: false, use_tma_store: false, flatten: true, gather_first: false}
      - {BLOCK_SIZE_M: 16, BLOCK_SIZE_N: 128, BLOCK_SIZE_K: 128, num_warps: 4, num_stages: 3, use_tma_load_x: false, use_tma_load_w: false, use_tma_load_dy: false, use_tma_store: false, flatten: true, gather_first: false}
      - {BLOCK_SIZE_M: 128, BLOCK_SIZE_N: 128, BLOCK_SIZE_K: 64, num_warps: 4, num_stages: 3, use_tma_load_x: true, use_tma_load_w: false, use_tma_load_dy: false, use_tma_store: false, flatten: false, gather_first: false}
      - {BLOCK_SIZE_M: 16, BLOCK_SIZE_N: 128, BLOCK_SIZE_K: 128, num_warps: 4, num_stages: 3, use_tma_load_x: false, use_tma_load_w: true, use_tma_load_dy: false, use_tma_store: true, flatten: false, gather_first: false}
      - {BLOCK_SIZE_M: 128, BLOCK_SIZE_N: 256, BLOCK_SIZE_K: 64, num_warps: 8, num_stages: 3, use_tma_load_x: true, use_tma_load_w: false, use_tma_load_dy: false, use_tma_store: false, flatten: true, gather_first: false}
      - {BLOCK_SIZE_M: 16, BLOCK_SIZE_N: 128, BLOCK_SIZE_K: 128, num_warps: 4, num_stages: 3, use_tma_load_x: false, use_tma_load_w: false, use_tma_load_dy: false, use_tma_store: true, flatten: false, gather_first: false}
      - {BLOCK_SIZE_M: 128, BLOCK_SIZE_N: 256, BLOCK_SIZE_K: 64, num_warps: 8, num_stages: 4, use_tma_load_x: true, use_tma_load_w: false, use_tma_load_dy: false, use_tma_store: true, flatten: false, gather_first: false}
  - when: mode in ['dX', 'backward']
    configs:
      - {BLOCK_SIZE_M: 128, BLOCK_SIZE_N: 64, BLOCK_SIZE_K: 256, num_warps: 8, num_stages: 4, use_tma_load_x: false, use_tma_load_w: true, use_tma_load_dy: true, use_tma_store: true, flatten: true, gather_first: false}
      - {BLOCK_SIZE_M: 64, BLOCK_SIZE_N: 64, BLOCK_SIZE_K: 128, num_warps: 4, num_stages: 3, use_tma_load_x: false, use_tma_load_w: false, use_tma_load_dy: false, use_tma_store: false, flatten: true, gather_first: false}
      - {BLOCK_SIZE_M: 128, BLOCK_SIZE_N: 64, BLOCK_SIZE_K: 256, num_warps: 8, num_stages: 3, use_tma_load_x: false, use_tma_load_w: false, use_tma_load_dy: false, use_tma_store: false, flatten: true, gather_first: false}
      - {BLOCK_SIZE_M: 16, BLOCK_SIZE_N: 64, BLOCK_SIZE_K: 256, num_warps: 4, num_stages: 3, use_tma_load_x: false, use_tma_load_w: false, use_tma_load_dy: false, use_tma_store: false, flatten: true, gather_first: false}
      - {BLOCK_SIZE_M: 128, BLOCK_SIZE_N: 64, BLOCK_SIZE_K: 128, num_warps: 8, num_stages: 4, use_tma_load_x: false, use_tma_load_w: true, use_tma_load_dy: true, use_tma_store: true, flatten: true, gather_first: false}
      - {BLOCK_SIZE_M: 128, BLOCK_SIZE_N: 64, BLOCK_SIZE_K: 256, num_warps: 8, num_stages: 4, use_tma_load_x: false, use_tma_load_w: true, use_tma_load_dy: false, use_tma_store: true, flatten: false, gather_first: false}
      - {BLOCK_SIZE_M: 64, BLOCK_SIZE_N: 64, BLOCK_SIZE_K: 128, num_warps: 8, num_stages: 3, use_tma_load_x: false, use_tma_load_w: false, use_tma_load_dy: false, use_tma_store: false, flatten: false, gather_first: false}
      - {BLOCK_SIZE_M: 128, BLOCK_SIZE_N: 64, BLOCK_SIZE_K: 256, num_warps: 8, num_stages: 3, use_tma_load_x: false, use_tma_load_w: true, use_tma_load_dy: true, use_tma_store: false, flatten: true, gather_first: false}
  - when: mode in ['dW', 'backward']
    configs:
      - {BLOCK_SIZE_M: 32, BLOCK_SIZE_N: 128, BLOCK_SIZE_K: 128, num_warps: 4, num_stages: 5, use_tma_load_x: true, use_tma_load_w: false, use_tma_load_dy: true, use_tma_store: true, flatten: true, gather_first: false}
      - {BLOCK_SIZE_M: 16, BLOCK_SIZE_N: 64, BLOCK_SIZE_K: 256, num_warps: 4, num_stages: 3, use_tma_load_x: true, use_tma_load_w: false, use_tma_load_dy: true, use_tma_store: false, flatten: false, gather_first: false}
      - {BLOCK_SIZE_M: 32, BLOCK_SIZE_N: 64, BLOCK_SIZE_K: 256, num_warps: 4, num_stages: 5, use_tma_load_x: true, use_tma_load_w: false, use_tma_load_dy: true, use_tma_store: false, flatten: true, gather_first: false}
      - {BLOCK_SIZE_M: 32, BLOCK_SIZE_N: 128, BLOCK_SIZE_K: 128, num_warps: 4, num_stages: 6, use_tma_load_x: true, use_tma_load_w: false, use_tma_load_dy: true, use_tma_store: true, flatten: true, gather_first: false}
      - {BLOCK_SIZE_M: 32, BLOCK_SIZE_N: 128, BLOCK_SIZE_K: 256, num_warps: 8, num_stages: 7, use_tma_load_x: true, use_tma_load_w: false, use_tma_load_dy: true, use_tma_store: false, flatten: true, gather_first: false}
      - {BLOCK_SIZE_M: 16, BLOCK_SIZE_N: 64, BLOCK_SIZE_K: 256, num_warps: 4, num_stages: 2, use_tma_load_x: true, use_tma_load_w: false, use_tma_load_dy: true, use_tma_store: false, flatten: false, gather_first: false}
      - {BLOCK_SIZE_M: 16, BLOCK_SIZE_N: 128, BLOCK_SIZE_K: 128, num_warps: 4, num_stages: 4, use_tma_load_x: true, use_tma_load_w: false, use_tma_load_dy: true, use_tma_store: true, flatten: true, gather_first: false}
      - {BLOCK_SIZE_M: 32, BLOCK_SIZE_N: 128, BLOCK_SIZE_K: 128, num_warps: 4, num_stages: 4, use_tma_load_x: true, use_tma_load_w: false, use_tma_load_dy: true, use_tma_store: true, flatten: true, gather_first: false}
