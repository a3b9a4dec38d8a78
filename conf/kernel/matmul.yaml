name: matmul
source: kexp.kernels.matmul
needs: nothing  # of a model's shapes
dtype: ${oc.select:model.precision,${oc.select:model.dtype,bf16}}
N: ${oc.select:model.hidden_size,4096}
K: ${oc.select:model.hidden_size,4096}
choices:
  dtype: [bf16, fp16]
