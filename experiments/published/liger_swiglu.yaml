# A plain @triton.jit kernel whose launcher picks num_warps by a rule. That rule is the incumbent.
kernel:
  source: liger_swiglu.py
  target: liger_kernel.ops.swiglu:_swiglu_forward_kernel
  tokens: 2048
cases: {n_cols: [768, 3584, 14336]}
space:
  knobs:
    num_warps: pow2 1..32
