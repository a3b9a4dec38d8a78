# Triton's own autotuner chooses for kernel.target; kexp checks and times its choices.
name: autotune
