kernel:
  name: index_reduce
  input_shape: [169343, 128]
  index_shape: [1166243]
  reduce: amax
