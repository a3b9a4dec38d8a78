kernel:
  name: index_select
  input_shape: [169343, 128]
  index_size: 1166243
