# The incumbent is the file that SGLang would load, or else the kernel file's default().
knobs:
  BLOCK_N: pow2 32..512
  BLOCK_K: pow2 16..128
  num_warps: [2, 4, 8]
  num_stages: [1, 2, 3]
hints:
  - BLOCK_K <= max(16, next_pow2(rank))
  - num_stages == 1 or BLOCK_K < rank  # a loop of one step has nothing to overlap
  - chunk * BLOCK_N <= 128 * 32 * num_warps  # the accumulator must fit the registers
# It has no seeds, since a search tries all of so few configs.
