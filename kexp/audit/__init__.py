"""`kexp check`: whether a table of any family will be loaded and will fit, found out with no GPU.

check.py       one table's findings, most of which come from its family
fit.py         whether each entry fits the GPU, which compiling.py finds out by compiling it
"""
