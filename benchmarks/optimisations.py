"""Our passes, patches, kernels and caches, each with a way to turn it off for a while."""

import contextlib
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from unittest import mock

import torch

from torch_lazy import config, system
from torch_lazy._torch.inductor import tuning
from torch_lazy._torch.inductor.fixes import rewrites, writes
from torch_lazy.backends.inductor import backend
from torch_lazy.backends.inductor.cpu import linking
from torch_lazy.backends.inductor.kernels import library
from torch_lazy.device import random_ops, views
from torch_lazy.memory import allocator
from torch_lazy.trace.ops import shape_inference
from torch_lazy.trace.program import Program
from torch_lazy.trace.storage import pool

PASS, CODEGEN, LINKING, RUNNING, RECORDING = "pass", "codegen", "linking", "running", "recording"
COMPILING = PASS, CODEGEN, LINKING


@dataclass(frozen=True)
class Switch:
    stage: str
    off: Callable[[], contextlib.AbstractContextManager]


def replacing(stage, owner, **attributes):
    """The replacements last from one use to the next, so a cache among them stays warm."""
    return Switch(stage, lambda: mock.patch.multiple(owner, **attributes))


def with_fresh_memory(owner, **attributes):
    """For what decides how kept memory is made."""

    @contextlib.contextmanager
    def off():
        torch.lazy.empty_cache()
        with mock.patch.multiple(owner, **attributes):
            yield
        torch.lazy.empty_cache()

    return Switch(RUNNING, off)


def without_pass(name):
    @contextlib.contextmanager
    def off():
        config.skip_passes = name
        yield
        config.skip_passes = ()

    return Switch(PASS, off)


@contextlib.contextmanager
def in_python():
    before, config.native = config.native, "off"
    yield
    config.native = before


def without_patch(name):
    others = {each: patch for each, patch in tuning.PATCHES.items() if each != name}
    return replacing(CODEGEN, tuning, PATCHES=others)


def nothing(*_):
    return None


BUILDING = "quick_probes", "quick_links", "whole_files"
"""These patches change no code, and show only in a process that starts from empty caches."""

SWITCHES = {
    **{name: without_pass(name) for name in backend.OPTIMISATIONS},
    **{name: without_patch(name) for name in tuning.PATCHES if name not in BUILDING},
    "index_propagation": replacing(CODEGEN, rewrites, _is_exact=nothing),
    "in_place_slices": replacing(CODEGEN, writes, LARGE_TENSOR=math.inf),
    "vector_math": replacing(LINKING, linking, _FUNCTION_CALL=re.compile("(?!)()()")),
    "arena": replacing(LINKING, linking, plan_memory=nothing),
    "huge_pages": replacing(RUNNING, system, ask_for_huge_pages=nothing),
    "halved_weights": with_fresh_memory(library, halved=nothing),
    "allocator": replacing(RUNNING, allocator, MIN_BYTES=1 << 62),
    "native": Switch(RECORDING, in_python),
    "shell_pool": replacing(RECORDING, pool, in_use=list),
    "view_cache": replacing(RECORDING, views, _in_inference_mode=nothing),
    "shape_cache": replacing(RECORDING, shape_inference, rule_key_for=nothing),
    "bulk_masks": replacing(RECORDING, random_ops, _suits_bulk=nothing),
    "resized_programs": replacing(RECORDING, Program, resized=nothing),
    "control": Switch(RECORDING, contextlib.nullcontext),
}
"""`control` turns nothing off, and so shows the noise. `shell_pool` and `view_cache` serve the
Python path, and show only under TORCH_LAZY_NATIVE=off."""
