defaults: [graph_ops, _self_]
knobs:
  PEEK: [false, true]  # look at an extreme before trying to move it
constraints:
  - not PEEK or reduce in ['amax', 'amin']
default: {PEEK: false}
