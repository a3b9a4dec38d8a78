"""Strategies, and the choice of a winner among finalists. Nothing here knows of GPUs."""
