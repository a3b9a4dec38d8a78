"""The fused-MoE tables of vLLM and SGLang.

Beside the modules that every family has:

release.py     what a release of an engine can do, as its source shows
shapes.py      the shapes that it asks for; fusion.py has SGLang's shared experts
backends.py    whether it uses Triton at all, on a card
launch.py      how each engine launches an entry
interface.py   the functions of each engine that kexp calls
"""
