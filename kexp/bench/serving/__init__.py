"""Measuring an OpenAI-compatible server.

bench.py        configs in, trials out: one server start serves all of a config's loads (server_run.py)
command.py      a config as a command, an environment and an options file
server.py       that command, running, behind a process that ends all it starts (keeper.py)
requests.py     what is sent; load.py sends it; metrics.py sums it up
transformers_server.py   the server of `engine=transformers`
"""
