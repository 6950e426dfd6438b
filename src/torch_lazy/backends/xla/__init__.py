"""XLA, through JAX and its PJRT client.

`backend` is the contract's side, `lower` turns a graph into a JAX function, and `rules` holds one
function for each op.
"""

from torch_lazy.backends.xla.backend import XlaBackend

__all__ = ["XlaBackend"]
