name: grouped_gemm
source: kexp.kernels.grouped_gemm
needs: moe
mode: forward
dtype: ${oc.select:model.precision,${oc.select:model.dtype,bf16}}
permute_x: false
permute_y: false
routing: uniform
routing_file: null
draws: 2
choices:
  mode: [forward, dX, dW, backward]
  dtype: [bf16, fp16]
  permute_x: [false, true]
  permute_y: [false, true]
  routing: [uniform, skewed]
  product: [forward, dX, dW]
  gemm: [up, down]
_products: {backward: [dX, dW]}
