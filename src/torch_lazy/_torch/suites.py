"""PyTorch's own test databases, which ship in its wheels under `torch.testing._internal`.

Importing them takes seconds, seeds the generator and freezes `torch.backends`' flags, so only the
conformance kit imports this, in a process of its own.
"""

import torch._lazy
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.testing._internal.common_optimizers import optim_db
from torch.testing._internal.common_utils import noncontiguous_like

__all__ = ["module_db", "noncontiguous_like", "op_db", "optim_db"]

# The random operators' wrapper calls Lazy Tensor Core's `mark_step`, so that its graph draws
# under the wrapper's seed. We draw at the call, and the kit chooses where to cut.
torch._lazy.mark_step = lambda *args, **kwargs: None
