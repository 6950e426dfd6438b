"""`import torch_lazy.compat` makes `torch._lazy` and its bindings run on torch_lazy.

Imports every package but `testing`.
"""

import os

from torch_lazy._torch import lazy_core
from torch_lazy.compat import bindings, dumps, extraction
from torch_lazy.runtime import closures, cuts

lazy_core.replace_bindings(bindings.CORE, bindings.TORCHSCRIPT)
lazy_core.replace_functions(
    bindings.add_step_closure, bindings.run_step_closures, extraction.extract_compiled_graph
)
cuts.observers.append(dumps.observe_cut)
closures.queue_limit = bindings.async_queue_limit
bindings.set_force_fallback(os.environ.get("LTC_FORCE_FALLBACK", ""))
