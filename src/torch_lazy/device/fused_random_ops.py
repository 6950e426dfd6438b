"""Random numbers for `config.rng = "fused"`: a hash of each element's position and a key.

Only the key comes from the generator. The hash is recorded as ordinary ops, so it fuses with its
users, and gives the same bits on every backend and on the interpreter.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from torch_lazy._torch.dispatch import Op, aten
from torch_lazy.memory import hardware
from torch_lazy.trace.capture import hoisted

_WORD = (1 << 32) - 1
# Chris Wellons found these by searching for 32-bit mixers. A word times either fits in an int64.
_MULTIPLIERS = 0x21F0AAAD, 0x735A2D97
_MAX_RANGE = 1 << 40
_SCRATCH = torch.Generator()


class Source:
    """Random numbers in the shape of one tensor. Each call gives new ones."""

    def __init__(self, target: torch.Tensor, generator: torch.Generator | None) -> None:
        self._shape, self._device, self._generator = target.shape, target.device, generator
        self.dtype = target.dtype

    def words(self) -> torch.Tensor:
        """32 bits for each element."""
        device, options = self._device, {"generator": self._generator, "device": hardware.device}
        draw_key = functools.partial(torch.randint, _WORD, (2,), **options)
        start, salt = hoisted(draw_key, device, is_key=True).unbind()
        x = (torch.arange(self._shape.numel(), device=device).view(self._shape) + start) & _WORD
        x = ((x ^ (x >> 16)) * _MULTIPLIERS[0] & _WORD) ^ salt
        x = (x ^ (x >> 15)) * _MULTIPLIERS[1] & _WORD
        return (x ^ (x >> 15)) * _MULTIPLIERS[0] & _WORD

    def bits(self, count: int) -> torch.Tensor:
        if count <= 32:
            return self.words() >> 32 - count
        return self.bits(count - 32) << 32 | self.words()

    def unit(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        """In [0, 1), also once rounded to `dtype`. By default, as fine as the target needs."""
        wide = torch.float64 if self.dtype is torch.float64 else torch.float32
        digits = 1 - round(math.log2(torch.finfo(dtype or wide).eps))
        return self.bits(digits).to(wide) * 2.0**-digits

    def exponential(self) -> torch.Tensor:
        """Never zero, since samplers divide by it."""
        drawn = -torch.log1p(-self.unit())
        return drawn.clamp_min(torch.finfo(drawn.dtype).eps / 4)

    def normal(self) -> torch.Tensor:
        return (2.0 * self.exponential()).sqrt() * (math.tau * self.unit()).cos()


def _integers(source: Source, low: int, high: int | None) -> torch.Tensor | None:
    if high is None or high - low > _MAX_RANGE:
        return None
    return source.bits(62) % (high - low) + low


def _uniform(source: Source, low: float = 0.0, high: float = 1.0) -> torch.Tensor:
    return source.unit(source.dtype) * float(high - low) + float(low)


RULES: dict[Op, Callable[..., torch.Tensor | None]] = {
    aten.bernoulli_.float: lambda s, p=0.5: s.unit() < float(p),
    aten.uniform_.default: _uniform,
    aten.normal_.default: lambda s, mean=0.0, std=1.0: s.normal() * float(std) + float(mean),
    aten.log_normal_.default: lambda s, mean=1.0, std=2.0: (s.normal() * std + mean).exp(),
    aten.exponential_.default: lambda s, rate=1.0: s.exponential() / float(rate),
    aten.cauchy_.default: lambda s, median=0.0, sigma=1.0: (
        (math.pi * (s.unit() - 0.5)).tan() * sigma + median
    ),
    aten.geometric_.default: lambda s, p: (s.exponential() / -math.log1p(-p)).ceil(),
    getattr(aten.random_, "from"): _integers,
    aten.random_.to: lambda s, high: _integers(s, 0, high),
}


def fused(op: Op, target: torch.Tensor, *args: Any, generator: Any = None) -> torch.Tensor | None:
    """What the op would fill the target with, or None if it has to be drawn at the call."""
    if op not in RULES or target.dtype.is_complex or not 0 < target.numel() <= _WORD:
        return None
    # For its errors. A generator of its own leaves the user's alone.
    sample = torch.empty(1, dtype=target.dtype, device="cpu")
    op(sample, *args, generator=_SCRATCH)
    return RULES[op](Source(target, generator), *args)
