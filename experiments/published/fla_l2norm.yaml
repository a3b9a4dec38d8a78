# The kernel is under @triton.autotune, so its own configs are the space and its key, D, is the table's axis.
kernel:
  source: fla_l2norm.py
  target: fla.modules.norm.l2norm:l2norm_fwd_kernel
  tokens: 131072
cases: {D: [64, 128, 256]}
