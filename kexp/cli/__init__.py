"""The commands. This floor wires the others together, and alone imports Hydra and OmegaConf."""
