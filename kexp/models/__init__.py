"""Models, and the kernel shapes of one rank.

hub.py, hf.py      a Hugging Face config.json, found and read into a `model:` block (with hf_fields.py, hf_size.py,
                   hf_precision.py)
model.py           that block, and one rank's share of it
"""
