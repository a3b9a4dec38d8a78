"""The kernel bench, over three kinds of process.

    kexp (client.py)          never imports torch
    └─ supervisor.py          imports torch once, never touches CUDA, and schedules the job (scheduler.py)
       ├─ one worker          the only process that runs the kernel's code on the device (worker.py)
       └─ a compiler a core   fills Triton's disk cache ahead of the worker (pool.py, compiler.py)

Workers and compilers are forked (child.py), so replacing a dead one costs no import.

In the worker, a config on a case is a candidate (candidate.py), and a winner gets further checks (winner.py). The
referee (referee.py) judges each call on a draw of inputs (draw.py, workloads.py) by check.py, bounds.py and scale.py.
"""
