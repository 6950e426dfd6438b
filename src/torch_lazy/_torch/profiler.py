"""Named spans in `torch.profiler`."""

from typing import Any

import torch

_C: Any = torch._C

# `torch.profiler.record_function` dispatches two ops even when no profiler is running.
profiler_span = _C._profiler._RecordFunctionFast
is_profiling = _C._autograd._profiler_enabled
