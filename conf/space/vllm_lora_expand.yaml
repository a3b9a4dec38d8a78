# The incumbent is the file that vLLM would load, or else the kernel file's default().
knobs:
  block_m: pow2 16..128
  block_n: pow2 32..512
  block_k: pow2 16..128
  num_warps: [2, 4, 8]
  num_stages: [1, 2, 3]
hints:
  - block_k <= max(16, next_pow2(rank))
  - num_stages == 1 or block_k < rank  # a loop of one step has nothing to overlap
  - block_m * block_n <= 128 * 32 * num_warps  # the accumulator must fit the registers
  # Each adapter's tokens have tiles of their own, which should not be mostly padding.
  - block_m <= max(16, M // 2)
# Made by benchmarks/make_seeds.py, from recordings/seeds/lora_expand.csv.gz: Qwen2.5 7B and Llama 3 70B on an H200.
seeds:
  - {block_m: 64, block_n: 128, block_k: 16, num_warps: 4, num_stages: 1}
  - {block_m: 16, block_n: 64, block_k: 16, num_warps: 4, num_stages: 1}
  - {block_m: 32, block_n: 128, block_k: 16, num_warps: 4, num_stages: 1}
  - {block_m: 16, block_n: 64, block_k: 16, num_warps: 2, num_stages: 1}
  - {block_m: 128, block_n: 64, block_k: 16, num_warps: 4, num_stages: 1}
  - {block_m: 32, block_n: 256, block_k: 16, num_warps: 4, num_stages: 1}
  - {block_m: 32, block_n: 64, block_k: 16, num_warps: 4, num_stages: 1}
  - {block_m: 128, block_n: 32, block_k: 16, num_warps: 4, num_stages: 1}
  - {block_m: 16, block_n: 128, block_k: 16, num_warps: 4, num_stages: 1}
  - {block_m: 16, block_n: 32, block_k: 16, num_warps: 4, num_stages: 1}
  - {block_m: 32, block_n: 64, block_k: 16, num_warps: 8, num_stages: 1}
  - {block_m: 16, block_n: 128, block_k: 16, num_warps: 2, num_stages: 1}
  - {block_m: 16, block_n: 256, block_k: 16, num_warps: 4, num_stages: 1}
  - {block_m: 64, block_n: 256, block_k: 16, num_warps: 4, num_stages: 1}
