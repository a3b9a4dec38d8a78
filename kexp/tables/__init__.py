"""Lookup tables, ours and the engines'. Standard library only, because servers import this."""
