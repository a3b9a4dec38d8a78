name: sglang_lora_expand
source: kexp.kernels.sglang_lora
needs: nothing
engine: sglang
package: null  # the folder of the engine's source; by default, the installed package
dtype: ${oc.select:model.dtype,bf16}
op: expand
rank: 16  # the server's --max-lora-rank
max_loras: 8
tokens: [16, 64, 256, 2048]
draws: 8
choices:
  dtype: [bf16, fp16]
  op: [expand]
