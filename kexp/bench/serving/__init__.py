"""Measuring an OpenAI-compatible server.

bench.py        configs in, trials out; fleet.py decides which of their servers stay up
server_run.py   one start of one server: its rounds, of which steady.py picks those that count, and its report
command.py      a config as a command, an environment and an options file; dummy.py makes up for missing files
server.py       that command, running, behind a process that ends all it starts (keeper.py); logs.py reads its log
requests.py     what is sent, made up or from a file (sample_files.py, samples.py)
load.py         sends it; metrics.py sums it up
transformers_server.py   the server of `engine=transformers`
"""
