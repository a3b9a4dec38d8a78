"""The internals of `graph_ops`."""
