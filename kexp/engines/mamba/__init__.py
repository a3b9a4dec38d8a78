"""vLLM's table for the state update of Mamba layers, which runs once for each token that is decoded."""
