"""Building our kernels as one library, and calling them.

Nothing here depends on a clock, so two processes with as many threads get the same bits.
"""

import ctypes
import functools
import struct
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

MAX_THREADS_ON_INTEL = 4
"""There MKL is as fast on two cores, and is tuned for many."""
OPERANDS, RANK = 5, 4
WINOGRAD_PLACES = 16
_COMPARED = 256
"""Columns at a time, so that a comparison takes little memory."""

_FILES = "operands", "vector_math", "tiles", "gemm", "attention", "winograd"
_OPERAND = struct.Struct(f"P{2 * RANK}qb0q")
_SCALAR_TYPES = {torch.int32: 3, torch.float16: 5, torch.float32: 6, torch.bfloat16: 15}
_ABSENT = bytes(_OPERAND.size)

_loaded: Any = None


def source_of(name: str) -> str:
    return Path(__file__).with_name(f"{name}.cpp").read_text()


def suits_processor(threads: int) -> bool:
    from torch_lazy._torch.inductor import codegen

    is_intel = "Intel" in str(torch.cpu.get_capabilities().get("cpu_name"))
    return codegen.targets_avx() and not (is_intel and threads > MAX_THREADS_ON_INTEL)


def build() -> bytes:
    from torch_lazy._torch.inductor import codegen

    return codegen.build_library("\n".join(map(source_of, _FILES)))


def load_library(library: bytes, kind: type[ctypes.CDLL]) -> ctypes.CDLL:
    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        file.write(library)
        file.flush()
        return kind(file.name)


def load(library: bytes) -> None:
    global _loaded
    if _loaded is None:
        loaded = load_library(library, ctypes.CDLL)
        loaded.packed_size.argtypes = ctypes.c_int64, ctypes.c_int64
        loaded.packed_size.restype = ctypes.c_int64
        _loaded = loaded


@functools.cache
def _function(name: str) -> Any:
    function = getattr(_loaded, name)
    function.argtypes = ctypes.c_int64, ctypes.c_char_p, ctypes.c_char_p
    function.restype = ctypes.c_bool
    return function


def address_of(name: str) -> int | None:
    return ctypes.cast(_function(name), ctypes.c_void_p).value


def run(name: str, numbers: Sequence[float], *operands: torch.Tensor | None) -> None:
    """The first operand is the result. `native/wrapper.h` has a twin of this."""
    described = b"".join(map(_described, operands)) + _ABSENT * (OPERANDS - len(operands))
    packed_numbers = struct.pack(f"{len(numbers)}d", *numbers)
    if not _function(name)(torch.get_num_threads(), described, packed_numbers):
        raise MemoryError(f"there is no memory for the scratch of {name}")


def _described(tensor: torch.Tensor | None) -> bytes:
    if tensor is None:
        return _ABSENT
    missing = RANK - tensor.dim()
    steps = (step * (size > 1) for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    geometry = *[1] * missing, *tensor.shape, *[0] * missing, *steps
    return _OPERAND.pack(tensor.data_ptr(), *geometry, _SCALAR_TYPES[tensor.dtype])


def packed(weight: torch.Tensor, is_transposed: bool) -> torch.Tensor:
    b = weight.t() if is_transposed else weight
    panels = weight.new_empty(_loaded.packed_size(*b.shape))
    run("pack", (), panels, b)
    return panels


def halved(weight: torch.Tensor, is_transposed: bool) -> torch.Tensor | None:
    """The right factor in 16 bits, if that changes no value: as for a model published in 16."""
    b = weight.t() if is_transposed else weight
    for dtype in (torch.bfloat16, torch.float16) if b.stride(0) == 1 else ():
        # The first row settles nearly every other case.
        if torch.equal(weight[0].to(dtype).float(), weight[0]):
            narrow = b.to(dtype)
            pairs = zip(narrow.split(_COMPARED, 1), b.split(_COMPARED, 1), strict=True)
            if all(torch.equal(x.float(), y) for x, y in pairs):
                return narrow
    return None


def winograd_filter(weight: torch.Tensor) -> torch.Tensor:
    size = WINOGRAD_PLACES * _loaded.packed_size(weight.shape[1], weight.shape[0])
    transformed = weight.new_empty(size)
    run("winograd_filter", (), transformed, weight)
    return transformed
