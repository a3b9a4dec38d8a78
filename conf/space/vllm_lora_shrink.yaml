# The incumbent is the file that vLLM would load, or else the kernel file's default().
knobs:
  block_m: pow2 16..128
  block_n: pow2 16..128
  block_k: pow2 64..512
  split_k: pow2 1..64
  num_warps: [2, 4, 8]
  num_stages: [2, 3, 4]
hints:
  - block_n <= max(16, next_pow2(rank))
  - (block_m + block_n) * block_k * 2 * num_stages <= hardware.shared_memory
  # Each adapter's tokens have tiles of their own, which should not be mostly padding.
  - block_m <= max(16, M // 2)
  # Splitting K buys programs with atomic adds, so it pays only until the GPU is full.
  - split_k == 1 or split_k * cdiv(M, block_m) <= 2048
