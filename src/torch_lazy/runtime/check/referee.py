"""Telling rounding from a fault, by running the ops again with their rounding errors magnified.

A float64 run of the whole graph would not do: it breaks a near tie, as at a ReLU's kink, one way
only, and a sound compiler may break it the other. So each op is run in a second precision, which
shows where and how far it rounds, and its result is moved by a random multiple of that. Whatever
such runs move as far as the backend did is ill-conditioned, and no evidence against it.
"""

import itertools
import math
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from torch_lazy._torch.flags import Flags
from torch_lazy.memory import hardware
from torch_lazy.runtime.check.closeness import Distance
from torch_lazy.runtime.check.replay import replay
from torch_lazy.runtime.execute.interpreter import call, operands_of, store
from torch_lazy.runtime.execute.out_of_memory import is_out_of_memory
from torch_lazy.trace.ops.op_tables import UNINITIALISED
from torch_lazy.trace.program import Instruction, Program

RUNS = 8
"""In pairs with opposite errors, so that one of the two falls on a tie's other side."""

MARGIN = 3
"""How many times as far off as any of those runs a backend may be."""

_GAIN = {torch.float64: 128, torch.float32: 128, torch.float16: 6, torch.bfloat16: 6}
"""The most that an error is magnified. Kernels for 16 bits work in float32, and round once."""

_SECOND_PRECISION = {
    torch.float16: torch.float32, torch.bfloat16: torch.float32,
    torch.float32: torch.float64, torch.complex64: torch.complex128,
    torch.float64: torch.float32, torch.complex128: torch.complex64,
}  # fmt: skip

_MATMULS = frozenset({
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_flash_attention_for_cpu_backward",
    "torch_lazy::gpu_attention", "torch_lazy::gpu_attention_backward",
    "addmm", "baddbmm", "bmm", "convolution", "convolution_backward", "mm",
})  # fmt: skip
"""They always round, and are slow in float64, so their errors are estimated."""

_NOISE_LENGTH = 65521
"""A prime, so that no two rows get the same noise."""


def unexcused(
    suspects: Mapping[int, Distance],
    program: Program,
    numbers: Sequence[Any],
    load: Callable[[int], torch.Tensor],
    measure: Callable[[int, torch.Tensor], Distance],
) -> list[int]:
    """The slots whose distance from the interpreter's values rounding does not explain."""
    left = dict(suspects)
    spread = dict.fromkeys(left, Distance())
    for run in range(RUNS):
        step = _Perturbed(program, numbers, run)
        try:
            for slot, value in replay(program.producers(left), load, step, [*left]):
                spread[slot] = Distance(*map(max, spread[slot], measure(slot, value)))
                if all(x <= MARGIN * y for x, y in zip(left[slot], spread[slot], strict=True)):
                    del left[slot]
        except Exception as error:
            # The errors may have moved an index out of range, or made a matrix singular.
            if is_out_of_memory(error):
                raise
    return list(left)


class _Perturbed:
    def __init__(self, program: Program, numbers: Sequence[Any], run: int) -> None:
        self.layouts, self.numbers = program.layouts, numbers
        generator = torch.Generator().manual_seed(run // 2)
        noise = torch.empty(_NOISE_LENGTH, dtype=torch.float32).uniform_(-1, 1, generator=generator)
        self.noise = (-noise if run % 2 else noise).to(hardware.device)
        self.garbage = run % 2
        self.seeds: dict[int, int] = {}

    def __call__(self, instruction: Instruction, values: dict[int, Any]) -> None:
        signature = instruction.signature
        operands = operands_of(instruction, self.layouts, values, self.numbers)
        family = signature.operator.family
        precise = None if family in _MATMULS else _in_second_precision(instruction, operands)
        returned = call(signature, operands)
        results, seed = _changed(instruction, operands, returned), self._seed(instruction)
        for i, result in enumerate(results):
            if family in UNINITIALISED:
                is_nan = self.garbage and (result.is_floating_point() or result.is_complex())
                result.fill_(math.nan if is_nan else self.garbage)
            elif result.dtype in _SECOND_PRECISION and result.numel():
                if precise and precise[i].shape == result.shape:
                    self._move(result, _measured_error(result, precise[i]), seed + i)
                else:
                    self._move(result, _estimated_error(result, signature.flags), seed + i)
        store(signature.returns, returned, values, instruction.results.start)

    def _seed(self, instruction: Instruction) -> int:
        """A computation that is repeated gets the same errors, as it does from any compiler."""
        sources = [self.seeds.get(slot, slot) for slot in instruction.slots]
        call = instruction.signature.operator.name, sources, instruction.numbers_in(self.numbers)
        seed = zlib.crc32(repr(call).encode())
        self.seeds.update(zip((*instruction.results, *instruction.written), itertools.count(seed)))
        return seed

    def _move(self, result: torch.Tensor, error: torch.Tensor, seed: int) -> None:
        if not error.nan_to_num_(0, 0).any():
            return
        repeats = math.ceil(result.numel() / _NOISE_LENGTH)
        noise = self.noise.roll(seed * 7919 % _NOISE_LENGTH).repeat(repeats)[: result.numel()]
        shift = error.mul_(noise.view(result.shape)).mul_(_GAIN[result.dtype.to_real()])
        result.copy_(result + shift)


def _measured_error(result: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    error = (other - result).abs()
    if result.dtype.to_real() is not torch.float64:
        return error
    # The second run was the coarser, and its errors are as much larger as its steps.
    return error.mul_(other != result.to(other.dtype)).mul_(2.0**-29)


def _estimated_error(result: torch.Tensor, flags: Flags) -> torch.Tensor:
    """That of rounding the result, and that of a sum whose terms cancel. A zero is exact."""
    size = result.abs().nan_to_num_(0, 0)
    wide = torch.promote_types(size.dtype, torch.float32)
    step = torch.finfo(wide).eps
    if size.dtype is torch.float32:  # TF32 and the like round each factor, but only once.
        step = max(step, flags.matmul_epsilon * _GAIN[torch.bfloat16] / _GAIN[torch.float32])
    cancelled = size.mean(dtype=wide) * step
    return (size.to(wide) * torch.finfo(size.dtype).eps).add_(cancelled).mul_(size > 0).div_(4)


def _in_second_precision(instruction: Instruction, operands: list[Any]) -> list[Any] | None:
    """What the op makes and writes when run on converted copies, if it has a kernel for those."""
    signature = instruction.signature
    kinds = [x.dtype for x in operands if isinstance(x, torch.Tensor)]
    is_single = torch.float32 in kinds and torch.float64 not in kinds

    def converted(i: int, operand: Any) -> Any:
        if isinstance(operand, torch.Tensor):
            dtype = _SECOND_PRECISION.get(operand.dtype, operand.dtype)
            if is_single and dtype is torch.float32:  # Of 16 bits, as a norm's input may be.
                dtype = torch.float64
            return operand.to(dtype, copy=i in signature.written)
        if is_single and isinstance(operand, float):  # As the kernel rounds it.
            return torch.tensor(operand, dtype=torch.float32).item()
        return operand

    try:
        copies = [converted(i, operand) for i, operand in enumerate(operands)]
        return _changed(instruction, copies, call(signature, copies))
    except Exception:
        return None


def _changed(instruction: Instruction, operands: list[Any], returned: Any) -> list[torch.Tensor]:
    signature = instruction.signature
    return [*_made(signature.returns, returned), *(operands[i] for i in signature.written)]


def _made(expected: Any, returned: Any) -> Iterable[torch.Tensor]:
    if isinstance(expected, tuple):
        return [x for each in zip(expected, returned, strict=True) for x in _made(*each)]
    return [] if expected is None or isinstance(expected, int) else [returned]
