knobs:
  BLOCK: pow2 256..8192  # elements a program
  COLUMNS: pow2 16..128  # of a strip
  num_warps: [2, 4, 8]
hints:
  - BLOCK <= 32 * 32 * num_warps
default: {BLOCK: 1024, COLUMNS: 32, num_warps: 4}
