# Triton's interpreter. It has no limits of its own, so it takes Hopper's, and spaces are pruned as they are there.
name: cpu
capability: 90
shared_memory: 232448
sms: 132
memory_gb: 80
