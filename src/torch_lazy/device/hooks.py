"""What the device does at other moments than an op's call."""

import contextlib
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from torch_lazy import system, worker
from torch_lazy._torch import flags, patches
from torch_lazy.backends import topology
from torch_lazy.config import config
from torch_lazy.memory import hardware
from torch_lazy.runtime import auto_cut, cuts, events, executor
from torch_lazy.trace.device_state import DeviceState, states
from torch_lazy.trace.source_lines import user_line
from torch_lazy.trace.tape import lock


def install() -> None:
    DeviceState.when_full = cut_full_tape
    register_optimizer_step_post_hook(_cut_before_next_op)
    patches.on_manual_seed(lambda seed: executor.current_executor().set_seed(seed))
    flags.around_changes(_nothing_pending)
    hardware.before_gpu_use.append(flags.include_gpu)
    if not system.IS_LINUX:
        topology.before_first_use.append(_warn_of_system)


def _warn_of_system() -> None:
    consequence = ", so it interprets every graph" * (config.backend == "interpreter")
    warnings.warn(f"torch_lazy is untested on {sys.platform}{consequence}", stacklevel=1)


@contextlib.contextmanager
def _nothing_pending() -> Iterator[None]:
    """Run each op under the flags of its call. A kernel or a compiler that sets one cannot cut."""
    if worker.local.worker is not None:
        yield
        return
    with lock:
        for state in [] if cuts.depth else list(states.values()):
            executor.cut(state, events.FLAG)
        yield


def cut_full_tape(state: DeviceState) -> None:
    with lock:
        if state.is_exporting:
            state.tape.limit = sys.maxsize
        elif site := state.tape.hints.step_site:
            executor.cut(state, events.OPTIMIZER, site)
        elif (limit := auto_cut.next_limit(state.tape)) is not None:
            executor.cut(state, events.LONG_TAPE)
            state.tape.limit = limit


def _cut_before_next_op(*step: Any) -> None:
    """Not at once: `zero_grad` usually follows, and then the gradients need not be stored."""
    if not torch.compiler.is_compiling():
        for tape in [each.tape for each in list(states.values())]:
            if tape.length:
                tape.limit, tape.hints.step_site = 0, user_line()
