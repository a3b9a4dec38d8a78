name: vllm_moe
source: kexp.kernels.vllm_moe
needs: moe
engine: vllm
package: null  # the folder of the engine's source; by default, the installed package
down: true  # tune the second GEMM's table too, where the engine reads one
dtype: ${oc.select:model.precision,${oc.select:model.dtype,bf16}}
activation_dtype: ${oc.select:model.dtype,bf16}
block_shape: null  # by default, the model's
routing: uniform
routing_file: null
draws: 4
choices:
  dtype: [bf16, fp16, fp8, fp8_per_channel, int8, int8_w8a16, int4]
  activation_dtype: [bf16, fp16]
  routing: [uniform, skewed]
