# A first table in under a minute, on any machine.
kernel: fused_moe
model: {name: qwen3_30b_a3b, tp: 2}
cases: {M: [1, 16, 256, 4096]}
budget: {configs: 32}

without_gpu:
  kernel: {name: fused_moe, draws: 1}
  model: tiny
  cases: {M: [1, 8]}
  budget: {configs: 4}
