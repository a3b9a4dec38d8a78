"""Checking a table with no GPU.

subject.py     the file, and the deployment that it is checked against
naming.py      whether the engine asks for a file of this name
content.py     whether it can use what is in it, and whether that is current
server_log.py  what a server's log says of it
fit.py         whether each entry fits the GPU, by compiling it (compiling.py)
"""
