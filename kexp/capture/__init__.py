"""From an unedited program's launches to experiments, and from their tables back into the program.

wrapper.py            runs the program, with startup/sitecustomize.py first on each Python's path
├─ recorder.py        in each process of `kexp capture`: holds autotuners still, and saves each new key
└─ pinned_folder.py   in each process of `kexp pin`: gives each kernel its table
suite.py              afterwards: an experiment for each kernel, which `kexp.kernels.captured` replays
"""
