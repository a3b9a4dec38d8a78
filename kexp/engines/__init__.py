"""What other programs load. Nothing here imports torch, and only plain data goes in and out.

registry.py            the engines, export formats and table families, each found by its name
vllm.py, sglang.py     where each engine keeps its tables, and its export format
source.py              finding an engine's source; extractor.py runs single functions of it
loader.py              reading a table of any family, and picking one from a folder
plan.py                a deployment, and what a family needs for it
incumbents.py, keyed.py, exporting.py, common_checks.py      what the families share
the folders            one table family each. family.py says what such a folder holds.
"""
