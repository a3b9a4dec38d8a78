kernel:
  name: scatter
  input_shape: [169343, 128]
  index_shape: [1166243, 128]
  edges: true
