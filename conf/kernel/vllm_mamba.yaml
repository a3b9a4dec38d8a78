name: vllm_mamba
source: kexp.kernels.vllm_mamba
needs: nothing
engine: vllm
package: null  # the folder of the engine's source; by default, the installed package
dtype: ${oc.select:model.dtype,bf16}
cache_dtype: ${.dtype}
# One rank's sizes. These are Nemotron-H's.
heads: 128
head_dim: 64
state_size: 128
groups: 8
choices:
  dtype: [bf16, fp16]
  cache_dtype: [bf16, fp16, fp32]
