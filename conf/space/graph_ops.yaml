knobs:
  BLOCK: pow2 256..8192  # elements a program
  COLUMNS: pow2 16..128  # of a strip
  num_warps: [2, 4, 8]
hints:
  - BLOCK <= 32 * 32 * num_warps
default: {BLOCK: 1024, COLUMNS: 32, num_warps: 4}
# Made by benchmarks/make_seeds.py, from recordings/seeds/graph_ops.csv.gz: 32 and 64 features on an H200.
seeds:
  - {BLOCK: 512, COLUMNS: 64, num_warps: 2}
  - {BLOCK: 256, COLUMNS: 128, num_warps: 2}
  - {BLOCK: 2048, COLUMNS: 16, num_warps: 4}
  - {BLOCK: 8192, COLUMNS: 32, num_warps: 8}
  - {BLOCK: 512, COLUMNS: 128, num_warps: 4}
  - {BLOCK: 1024, COLUMNS: 64, num_warps: 2}
