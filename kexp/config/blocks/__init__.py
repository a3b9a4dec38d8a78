"""A module for each block of an experiment's YAML."""
