name: index_reduce
source: kexp.kernels.graph_ops
needs: nothing
operator: index_reduce
dim: 0
input_shape: [256, 16]
index_shape: [1024]
src_shape: null  # by default, just what the index covers
reduce: mean
include_self: true
indices: uniform
sorted: false
choices:
  indices: [uniform, power_law]
  sorted: [false, true]
  include_self: [true, false]
  reduce: [prod, mean, amax, amin]
