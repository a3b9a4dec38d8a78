"""Lookup tables, and pinning a kernel to one. Standard library only, because servers import this."""
