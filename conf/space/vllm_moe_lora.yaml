# The incumbent is the files that vLLM would load, or else the tiles that it takes from the MoE table.
# Where a release does both halves in one kernel, it reads only block_m, and the other knobs keep their first values.
knobs:
  block_m: pow2 16..128
  shrink:
    block_n: pow2 16..64
    block_k: [128, 64, 256]
    split_k: pow2 1..8
    num_warps: [4, 2]
    num_stages: [3, 2, 4]
  expand:
    block_n: [128, 64, 256]
    block_k: pow2 16..64
    num_warps: [4, 8]
    num_stages: [2]
hints:
  - shrink.block_n <= max(16, next_pow2(rank)) and expand.block_k <= max(16, next_pow2(rank))
  - block_m <= 32 or M * topk >= 8 * E * ep  # a larger tile would be nearly all padding
seeds:
  - {block_m: 16, shrink: &shrink {block_n: 16, block_k: 128, split_k: 1, num_warps: 4, num_stages: 3}, expand: &expand {block_n: 128, block_k: 16, num_warps: 4, num_stages: 2}}
  - {block_m: 32, shrink: *shrink, expand: *expand}
  - {block_m: 64, shrink: *shrink, expand: *expand}
  - {block_m: 128, shrink: *shrink, expand: *expand}
