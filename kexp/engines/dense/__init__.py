"""The tables of both engines for linear layers in block FP8. Only the installed package can hold them."""
