"""A program that is derived from one of other sizes is the one that decoding would give."""

import pytest
import torch
from helpers import LAZY, ramp
from programs import PROGRAMS

from torch_lazy import mark_step
from torch_lazy.runtime import cuts
from torch_lazy.trace.program import Program

FIELDS = "instructions", "layouts", "inputs", "changed", "default_dtypes", "flags", "nbytes"


def near_misses(device):
    calls = [
        *(lambda x: x * 2, lambda x: x[1:] * 2, lambda x: x.mul_(2), lambda x: x.add_(2)),
        *(lambda x: x.max(0), lambda x: x.sum(0), lambda x: x.sort(), lambda x: x.sin()),
        *(lambda x: x.clamp(min=x), lambda x: x.clamp(max=x), lambda x: x * x),
    ]
    for size, call in enumerate(calls * 2, 3):
        call(ramp(size).to(device))
        mark_step()


def through_the_bridge(device):
    compiled = torch.compile(lambda x: x.sin().cos(), backend="lazy")
    for size in (3, 4, 5):
        (compiled(ramp(2).to(device)).sum() * ramp(size).to(device)).cpu()


@pytest.mark.parametrize("run", [PROGRAMS["generation"], near_misses, through_the_bridge])
def test_a_resized_program_equals_the_decoded_one(run):
    run(LAZY)
    derived = 0
    for (_, code), entry in cuts.cache._entries.items():
        decoded = Program(code)
        assert [getattr(entry.program, x) for x in FIELDS] == [getattr(decoded, x) for x in FIELDS]
        derived += bool(entry.program._places)
    assert derived > 1
