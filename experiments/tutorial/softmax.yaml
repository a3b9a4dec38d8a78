kernel: {source: softmax.py}
cases: {rows: [1024, 4096], cols: [512, 4096]}
space:
  knobs:
    BLOCK: pow2 512..4096
    ROWS: [1, 2, 4]
    num_warps: [2, 4, 8]
  constraints: [BLOCK >= cols]
  default: {BLOCK: 4096, ROWS: 1, num_warps: 4}
