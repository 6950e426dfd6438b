"""Adapters for other libraries, and for the parts of PyTorch that a program may never use.

An adapter that imports its library, such as `lightning`, is imported by name.

Imports `device` and the packages that it imports.
"""

import torch

from torch_lazy.integrations import hugging_face


def install() -> None:
    """Called once, by `import torch_lazy`."""
    hugging_face.install()
    if torch.distributed.is_available():
        from torch_lazy.integrations import collectives, sharding

        collectives.install()
        sharding.install()
