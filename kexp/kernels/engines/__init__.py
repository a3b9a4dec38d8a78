"""Running an engine's own MoE kernel from its source, without importing the engine.

package.py   where the source is, and what kexp calls in it
picking.py   those functions, and what they refer to, as modules
target.py    the GPU as the engines' platform checks ask about it
layer.py     the tensors of the two GEMMs, and their right answer
gemms.py     those tensors made ready for one config
"""
