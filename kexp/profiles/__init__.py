"""The ways to deploy a model on some GPUs.

profile.py     one way to deploy, and the order in which several are preferred
manifests.py   profiles from a file
derive.py      profiles from the model alone
listing.py     which profiles can run on the GPUs, and the choice of one
"""
