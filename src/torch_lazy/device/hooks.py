"""What the device does at other moments than an op's call."""

from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from torch_lazy._torch import patches
from torch_lazy.runtime import executor, journal
from torch_lazy.trace.sites import user_line
from torch_lazy.trace.tape import Tape, tapes


def install() -> None:
    Tape.when_full = cut_full_tape
    register_optimizer_step_post_hook(_cut_before_next_op)
    patches.on_manual_seed(lambda seed: executor.current_executor().set_seed(seed))


def cut_full_tape(tape: Tape) -> None:
    executor.cut(tape, journal.OPTIMIZER if tape.step_site else journal.LONG_TAPE, tape.step_site)


def _cut_before_next_op(*step: Any) -> None:
    """Not at once: `zero_grad` usually follows, and then the gradients need not be stored."""
    if not torch.compiler.is_compiling():
        for tape in list(tapes.values()):
            if tape.code:
                tape.limit, tape.step_site = 0, user_line()
