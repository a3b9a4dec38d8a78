name: mla_decode
source: kexp.kernels.mla_decode
needs: mla
dtype: ${oc.select:model.dtype,bf16}
cache_dtype: ${oc.select:model.kv_dtype,${.dtype}}
page_size: 64
ragged: false  # true spreads the lengths from half the mean to one and a half times it
fixed_splits: null  # the one split count to use, for a reader that ignores the table's
choices:
  dtype: [bf16, fp16]
  cache_dtype: [bf16, fp16, fp8]
  ragged: [false, true]
