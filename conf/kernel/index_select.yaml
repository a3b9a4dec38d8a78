name: index_select
source: kexp.kernels.graph_ops
needs: nothing
operator: index_select
dim: 0
input_shape: [256, 16]
index_size: 1024
indices: uniform
sorted: false
choices:
  indices: [uniform, power_law]
  sorted: [false, true]
