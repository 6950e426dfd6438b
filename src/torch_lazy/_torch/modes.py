"""Thread state for running hardware ops, shape functions and compilers on our own behalf.

A cut can happen under any of the user's modes: autocast, `vmap`, a dispatch mode, a default
device. Those applied when the ops were recorded, and must not apply a second time.
"""

import contextlib
import functools
import logging
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes

from torch_lazy.interrupts import HeldInterrupt

_C: Any = torch._C


def _key_set(*names: str) -> Any:
    sets = (_C.DispatchKeySet(getattr(_C.DispatchKey, name)) for name in names)
    return functools.reduce(operator.or_, sets)


# A device's autocast is on unless its key is excluded, so all are: ours is AutocastIPU.
_AUTOCAST = _key_set(*(name for name in dir(_C.DispatchKey) if name.startswith("Autocast")))
_BELOW_AUTOGRAD = (
    _key_set("BackendSelect"),
    (_AUTOCAST | _key_set("AutogradFunctionality", "AutogradOther", "ADInplaceOrView")),
)
_NEW_THREAD = _key_set("BackendSelect", "ADInplaceOrView"), _AUTOCAST


# Within these two, an op goes straight to its device's kernel. They are PyTorch's own C++ guards,
# unwrapped: Ctrl-C could land inside a Python wrapper, and leave autograd off for the thread.
bare_kernels = functools.partial(_C._ForceDispatchKeyGuard, *_BELOW_AUTOGRAD)
no_overrides = _C.DisableTorchFunction


@contextlib.contextmanager
def no_user_modes() -> Iterator[None]:
    """The state of a new thread under `no_grad`, for code that installs modes of its own."""
    functions = [_C._pop_torch_function_stack() for _ in range(_C._len_torch_function_stack())]
    try:
        with (
            temporarily_clear_interpreter_stack(),
            _disable_current_modes(),
            torch.inference_mode(False),
            torch.no_grad(),
            _C._ForceDispatchKeyGuard(*_NEW_THREAD),
            _C._EnableTorchFunction(),
        ):
            yield
    finally:
        for mode in reversed(functions):
            _C._push_on_torch_function_stack(mode)


def is_transforming() -> bool:
    """Whether `torch.func` or forward-mode autograd is at work."""
    forward_ad: Any = torch.autograd.forward_ad
    return bool(_C._are_functorch_transforms_active() or forward_ad._current_level >= 0)


def is_in_backward() -> bool:
    return bool(_C._current_graph_task_id() != -1)


@contextlib.contextmanager
def as_if_exporting() -> Iterator[None]:
    """Libraries then leave out the reads with which they choose a faster way."""
    flags = vars(torch.compiler)
    before = {name: flags[name] for name in ("_is_compiling_flag", "_is_exporting_flag")}
    flags.update(dict.fromkeys(before, True))
    try:
        yield
    finally:
        flags.update(before)


def prepare_fake_tensors_for_threads() -> None:
    """Call it before a short-lived thread makes fake tensors, on a thread that will last.

    In a CUDA build without a GPU, torch 2.11 leaves a global pointing into the first such thread.
    """
    if torch.backends.cuda.is_built() and not torch.cuda.is_available():
        _C._ensureCUDADeviceGuardSet()


@contextlib.contextmanager
def fake_tensors() -> Iterator[None]:
    """Within this, tensors have no data and ops run their meta kernels as the hardware would."""
    # The mode logs a traceback for each op that it rejects; we let the real kernel speak instead.
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    with HeldInterrupt(), no_user_modes():
        was_disabled, logger.disabled = logger.disabled, True
        try:
            # An op with no meta kernel runs its real one on zeros.
            mode = FakeTensorMode(allow_fallback_kernels=True)
            mode.cache_enabled = False  # It has no bound, and we keep our own.
            with mode:
                yield
        finally:
            logger.disabled = was_disabled
