# The incumbent is the file that vLLM would load, or else the kernel file's default().
knobs:
  BLOCK_SIZE_M: pow2 4..128
  num_warps: pow2 1..8
hints:
  - BLOCK_SIZE_M <= max(4, next_pow2(head_dim))
# It has no seeds, since a search tries all of so few configs.
