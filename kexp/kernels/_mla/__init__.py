"""The internals of `mla_decode`."""
