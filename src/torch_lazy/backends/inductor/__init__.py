"""TorchInductor: fused, vectorised and threaded C++ kernels.

Inductor writes the code. We build it into one library and load that ourselves, so that a process
that only runs executables never imports Inductor, which takes seconds.
"""

from torch_lazy.backends.inductor.backend import InductorBackend

__all__ = ["InductorBackend"]
