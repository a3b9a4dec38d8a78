"""The fused-MoE tables of vLLM and SGLang.

Beside the modules that every family has:

shapes.py      the shapes that each engine asks for
launch.py      how each engine launches an entry
interface.py   the functions of each engine that kexp calls
"""
