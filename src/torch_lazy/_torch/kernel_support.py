"""What Inductor's generated code takes from PyTorch at run time."""

from typing import Any

import torch

_guards: Any = torch._C._dynamo.guards

DATA_POINTER_FUNCTION: int = _guards._torchinductor_pyobject_tensor_data_ptr
"""The address of a C function from a tensor's Python object to its data."""
