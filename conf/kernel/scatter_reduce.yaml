name: scatter_reduce
source: kexp.kernels.graph_ops
needs: nothing
operator: scatter_reduce
dim: 0
input_shape: [256, 16]
index_shape: [1024, 16]
src_shape: null  # by default, just what the index covers
reduce: sum
include_self: true
edges: false  # true draws one index for each slice along dim, and repeats it across the slice
indices: uniform
sorted: false
choices:
  indices: [uniform, power_law]
  sorted: [false, true]
  edges: [false, true]
  include_self: [true, false]
  reduce: [sum, prod, mean, amax, amin]
