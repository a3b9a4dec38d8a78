knobs:
  BLOCK_M: pow2 16..256
  BLOCK_N: pow2 32..256
  BLOCK_K: pow2 32..256
  GROUP_M: [1, 8]
  num_warps: [4, 8]
  num_stages: 2..6
constraints:
  # The operands' tiles must fit shared memory, and the accumulator the registers.
  - >
    (BLOCK_M + BLOCK_N) * BLOCK_K * 2
    * (num_stages if hardware.capability == 90 and BLOCK_M >= 64 else num_stages - 1)
    <= hardware.shared_memory
  - BLOCK_M * BLOCK_N <= 128 * 32 * num_warps
default: {BLOCK_M: 128, BLOCK_N: 128, BLOCK_K: 64, GROUP_M: 8, num_warps: 4, num_stages: 3}
# Made by benchmarks/make_seeds.py, from an H100 run at the default shape.
seeds:
  - {BLOCK_M: 64, BLOCK_N: 32, BLOCK_K: 128, GROUP_M: 1, num_warps: 4, num_stages: 6}
  - {BLOCK_M: 128, BLOCK_N: 256, BLOCK_K: 64, GROUP_M: 8, num_warps: 8, num_stages: 3}
  - {BLOCK_M: 128, BLOCK_N: 64, BLOCK_K: 64, GROUP_M: 8, num_warps: 8, num_stages: 5}
  - {BLOCK_M: 16, BLOCK_N: 32, BLOCK_K: 256, GROUP_M: 1, num_warps: 4, num_stages: 5}
  - {BLOCK_M: 64, BLOCK_N: 32, BLOCK_K: 128, GROUP_M: 1, num_warps: 8, num_stages: 5}
  - {BLOCK_M: 128, BLOCK_N: 256, BLOCK_K: 64, GROUP_M: 1, num_warps: 8, num_stages: 4}
  - {BLOCK_M: 64, BLOCK_N: 128, BLOCK_K: 64, GROUP_M: 8, num_warps: 8, num_stages: 5}
  - {BLOCK_M: 16, BLOCK_N: 32, BLOCK_K: 256, GROUP_M: 8, num_warps: 4, num_stages: 4}
  - {BLOCK_M: 64, BLOCK_N: 32, BLOCK_K: 256, GROUP_M: 1, num_warps: 8, num_stages: 4}
  - {BLOCK_M: 16, BLOCK_N: 64, BLOCK_K: 256, GROUP_M: 1, num_warps: 4, num_stages: 4}
