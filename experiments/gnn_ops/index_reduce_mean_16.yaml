kernel:
  name: index_reduce
  input_shape: [169343, 16]
  index_shape: [1166243]
  reduce: mean
