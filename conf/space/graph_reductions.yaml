defaults: [graph_ops, _self_]
knobs:
  PEEK: [false, true]  # look at an extreme before trying to move it
constraints:
  - not PEEK or reduce in ['amax', 'amin']
default: {PEEK: false}
# Made by benchmarks/make_seeds.py, from recordings/seeds/graph_reductions.csv.gz: 64 features on an H200.
seeds:
  - {BLOCK: 512, COLUMNS: 64, num_warps: 8, PEEK: false}
  - {BLOCK: 512, COLUMNS: 32, num_warps: 4, PEEK: true}
  - {BLOCK: 256, COLUMNS: 64, num_warps: 4, PEEK: false}
  - {BLOCK: 256, COLUMNS: 32, num_warps: 2, PEEK: true}
  - {BLOCK: 512, COLUMNS: 32, num_warps: 4, PEEK: false}
  - {BLOCK: 1024, COLUMNS: 32, num_warps: 8, PEEK: true}
