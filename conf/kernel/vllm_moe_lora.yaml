name: vllm_moe_lora
source: kexp.kernels.vllm_moe_lora
needs: moe
engine: vllm
package: null  # the folder of the engine's source; by default, the installed package
dtype: ${oc.select:model.dtype,bf16}  # that of the adapters, whatever the experts' own
rank: 16  # the server's --max-lora-rank
max_loras: 4
draws: 2
choices:
  dtype: [bf16, fp16]
