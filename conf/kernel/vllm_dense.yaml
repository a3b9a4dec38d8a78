name: vllm_dense
source: kexp.kernels.vllm_dense
needs: nothing
engine: vllm
package: null  # the folder of the engine's source; by default, the installed package
dtype: ${oc.select:model.dtype,bf16}  # that of the result
block_shape: [128, 128]
choices:
  dtype: [bf16, fp16]
