"""The kernels that kexp ships. Each is written as a user's is, and a server may import it."""
