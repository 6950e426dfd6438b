"""`torch.compile(fn, backend="lazy")`: each of Dynamo's graphs goes on the tape as one entry.

Its other modules are loaded only once something has imported Dynamo.
"""

from torch_lazy._torch import dynamo_import
from torch_lazy._torch.imports import when_imported


def install() -> None:
    dynamo_import.allow_fake_lazy_tensors()
    when_imported("torch._dynamo", lambda dynamo: _register())


def _register() -> None:
    from torch_lazy.integrations.bridge import registration

    registration.register()
