# The incumbent is the file that SGLang would load, or else the kernel file's default().
knobs:
  BLOCK_N: pow2 16..128
  BLOCK_K: pow2 64..1024
  num_warps: [2, 4, 8]
  num_stages: [2, 3, 4]
hints:
  - BLOCK_N <= 4 * next_pow2(rank) or BLOCK_N == 16
  - (chunk + BLOCK_N) * BLOCK_K * 2 * num_stages <= hardware.shared_memory
# Made by benchmarks/make_seeds.py, from recordings/seeds/sglang_lora_shrink.csv.gz: Qwen2.5 7B and Llama 3 70B on an H200.
seeds:
  - {BLOCK_N: 16, BLOCK_K: 512, num_warps: 2, num_stages: 4}
  - {BLOCK_N: 16, BLOCK_K: 512, num_warps: 2, num_stages: 3}
  - {BLOCK_N: 16, BLOCK_K: 1024, num_warps: 4, num_stages: 3}
  - {BLOCK_N: 32, BLOCK_K: 512, num_warps: 4, num_stages: 3}
  - {BLOCK_N: 32, BLOCK_K: 512, num_warps: 2, num_stages: 3}
  - {BLOCK_N: 16, BLOCK_K: 1024, num_warps: 2, num_stages: 3}
  - {BLOCK_N: 16, BLOCK_K: 512, num_warps: 4, num_stages: 4}
  - {BLOCK_N: 16, BLOCK_K: 1024, num_warps: 8, num_stages: 3}
  - {BLOCK_N: 16, BLOCK_K: 256, num_warps: 2, num_stages: 4}
  - {BLOCK_N: 32, BLOCK_K: 512, num_warps: 4, num_stages: 4}
