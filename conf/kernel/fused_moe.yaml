name: fused_moe
source: kexp.kernels.fused_moe
needs: moe
dtype: ${oc.select:model.precision,${oc.select:model.dtype,bf16}}
routing: uniform
routing_file: null
draws: 4  # times are means over this many routings, so that no winner fits one lucky draw
choices:
  dtype: [bf16, fp16]
  routing: [uniform, skewed]
