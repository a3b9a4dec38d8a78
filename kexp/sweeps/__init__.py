"""One `kexp run`: its jobs, and where they run.

command.py      from the command's words to its exit status; isolated.py does that in a process of its own
sweep.py        several jobs under one parent folder
task.py         what a launcher calls for each job
launchers.py    here in turn, side by side (parallel.py), or through a Hydra launcher (slurm.py)
"""
