"""Models, the ways to deploy them, and the kernel shapes that follow.

hub.py, hf.py      a Hugging Face config.json, found and read into a `model:` block (with hf_fields.py, hf_size.py,
                   hf_precision.py)
model.py           that block, and one rank's share of it
engines.py         what an engine changes in that share
profile.py         one way to deploy, and the order of several
manifests.py       profiles from a file; derive.py, from the model alone
listing.py         profiles against GPUs, and the choice of one
"""
