kernel:
  name: scatter_reduce
  input_shape: [169343, 16]
  index_shape: [1166243, 16]
  edges: true
  reduce: sum
