"""Benches: they measure configs on cases."""
