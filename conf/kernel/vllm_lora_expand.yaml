name: vllm_lora_expand
source: kexp.kernels.vllm_lora
needs: nothing
engine: vllm
package: null  # the folder of the engine's source; by default, the installed package
dtype: ${oc.select:model.dtype,bf16}
op: expand
add_inputs: true  # false where the server has VLLM_LORA_ENABLE_DUAL_STREAM=1
rank: 16  # the server's --max-lora-rank
max_loras: 4
draws: 2
choices:
  dtype: [bf16, fp16]
  op: [expand]
  add_inputs: [true, false]
