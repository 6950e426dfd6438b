"""Every pointwise op and reduction on edge values, compiled, against eager in units of last place.

Too slow for the test suite, which runs a small share: `make sweep-edges` runs it.

Eager answers twice, with its vector loops and with its scalar ones, and either answer will do. A
result that is not exactly rounded may also be no further than eager's from a float64 run, which
for a variance of float64 values is given them less their mean.
"""

import argparse
import contextlib
import fnmatch
import functools
import itertools
import json
import math
import operator
import os
import random
import sys
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch
from edge_cases import DTYPES, cases
from helpers import LAZY, count, fallbacks, use

import torch_lazy
from torch_lazy.lowering.numbers import Numbers
from torch_lazy.runtime import cuts
from torch_lazy.runtime.compile import jobs

CASES_PER_GRAPH = 75
LOOPS = ("vector", "scalar")
ULPS, ULPS_IN_16_BITS = 4, 1

EXACTLY_ROUNDED = frozenset({
    "amax", "amin", "aminmax", "ceil", "clamp", "clamp_max", "clamp_min", "clone", "complex",
    "copysign", "cummax", "cummin", "div", "floor", "floor_divide", "fmax", "fmin", "fmod", "frac",
    "frexp", "hardshrink", "hardtanh", "heaviside", "masked_fill", "max", "maximum", "median",
    "min", "minimum", "mul", "nan_to_num", "nanmedian", "neg", "nextafter", "reciprocal", "relu",
    "relu6", "remainder", "round", "sign", "square", "threshold", "threshold_backward", "to",
    "trunc", "where", "abs", "add", "sub", "rsub",
})  # fmt: skip


@dataclass
class Unspecified:
    """Something that PyTorch does not fix, with the patterns of the ops that it concerns."""

    reason: str
    ops: str
    where: Callable | None = None
    """From the case, our result and eager's: the elements that may be anything."""
    terms: Callable | None = None
    """From the case and eager's result: a size, in whose last places the error is counted."""


def operands_of(case):
    """In double precision, with any number that stands for a tensor."""
    numbers = [case.settings[x] for x in ("other", "weight") if x in case.settings]
    numbers = [
        torch.tensor(x, dtype=torch.complex128 if isinstance(x, complex) else torch.float64)
        for x in numbers
    ]
    return [x.to(torch.promote_types(x.dtype, torch.float64)) for x in [*case.operands, *numbers]]


def product_in(case):
    """The size of the product that the op adds to something, with 0 for what is not finite."""
    first, second, *rest = (x.nan_to_num(0, 0, 0) for x in operands_of(case))
    if case.family == "lerp":
        return (second - first).abs() * (rest[0].abs() + 1)
    if case.family in ("addcmul", "addcdiv"):
        factor = rest[0] if case.family == "addcmul" else (1 / rest[0]).nan_to_num(0, 0, 0)
        return (case.settings["value"] * second * factor).abs()
    alpha = case.settings["alpha"]
    return None if alpha == 1 else (alpha * (first if case.family == "rsub" else second)).abs()


def product_overflows(case, got, wanted):
    size = product_in(case) if is_inexact(got) else None
    if size is None:
        return torch.tensor(False)
    return (size > widest(got).max) | are_zeros(case, got, wanted)


def quotient_overflows(case, got, wanted):
    operands = operands_of(case)
    if not is_inexact(got) or len(operands) != 2:
        return torch.tensor(False)
    dividend, divisor = operands
    is_finite = dividend.isfinite() & (divisor != 0)
    return wanted.isnan() & is_finite & ((dividend / divisor).abs() > widest(got).max)


def widest(x):
    """The range of the arithmetic for this result."""
    return torch.finfo(x.dtype if x.itemsize >= 4 else torch.float32)


def coarseness(x):
    """Its last place, in those of its arithmetic."""
    return torch.finfo(x.dtype).eps / widest(x).eps


def are_zeros(case, got, wanted):
    return (got == 0) & (wanted == 0)


def summands(case, wanted):
    """What rounding errors grow to in a sum or product of this many terms."""
    x = case.operands[0]
    sizes, growth = size_of(x).nan_to_num(0, 0), x.shape[1] ** 0.5
    if wanted.is_floating_point() and case.family in ("var_mean", "std_mean"):
        return torch.maximum(size_of(wanted), sizes.mean(1)) * growth
    if "mean" in case.family or case.family in ("sum", "nansum", "cumsum"):
        return (sizes.mean(1) if "mean" in case.family else sizes.sum(1)) * growth
    if "prod" in case.family and is_inexact(wanted):
        growth *= coarseness(wanted)
    if case.family in ("_log_softmax", "logsumexp", "logcumsumexp"):
        return torch.full_like(size_of(wanted), growth)  # A sum's relative error becomes absolute.
    return size_of(wanted) * growth


def leaves_range(case, got, wanted):
    """Rows for which some order of the terms takes a partial result out of range."""
    if not is_inexact(got):
        return torch.tensor(False)
    # Eager multiplies 16-bit floats in 16 bits.
    info = torch.finfo(got.dtype) if "prod" in case.family else widest(got)
    logs = size_of(case.operands[0]).log().nan_to_num(0, 0, 0)
    if "prod" in case.family:
        high, low = logs.clamp(min=0).sum(1), logs.clamp(max=0).sum(1)
    elif "var" in case.family or "std" in case.family:
        high, low = (2 * logs + math.log(4)).logsumexp(1), 2 * logs.amax(1) + math.log(info.eps)
    elif "norm" in case.family:
        order = case.settings["ord"]
        high, low = logs.logsumexp(1) + 1e-3, 0
        high = (logs * order).logsumexp(1) / min(order, 1) + 1e-3 if 0 < order < math.inf else high
    else:
        high, low = logs.logsumexp(1) + 1e-3, 0
    return (high > math.log(info.max)) | (low < math.log(info.tiny))


def complex_overflows(case, got, wanted):
    return ~(got.isfinite() | wanted.isfinite()) if got.is_complex() else torch.tensor(False)


def point_to_equals(case, got, wanted):
    if case.layout == "all" or got.dtype is not torch.int64 or case.dtype is torch.int64:
        return torch.tensor(False)
    ours, eagers = (case.operands[0].gather(1, x[:, None])[:, 0] for x in (got, wanted))
    return is_identical(ours, eagers) | (ours == eagers)


def does_not_fit(case, got, wanted):
    x = case.operands[0]
    if is_inexact(got) or got.dtype is torch.bool or not is_inexact(x):
        return torch.tensor(False)
    info, whole = torch.iinfo(got.dtype), x.real.double().trunc()
    return ~((whole >= float(info.min)) & (whole < float(info.max + 1)))


FUSED = "add sub rsub addcmul addcdiv lerp"
ACCUMULATING = "*sum *mean *prod var std linalg_vector_norm"

UNSPECIFIED = [
    Unspecified(
        "A product and a sum are rounded once or twice, as the processor has a fused instruction.",
        FUSED,
        terms=lambda case, _: product_in(case),
    ),
    Unspecified(
        "For the same reason, the product may or may not overflow or underflow.",
        FUSED,
        product_overflows,
    ),
    Unspecified(
        "Neither zero is the greater: eager's own `maximum` picks one by its place in the loop.",
        "clamp* hardtanh relu relu6 *max *min maximum minimum",
        are_zeros,
    ),
    Unspecified(
        "The order of a reduction's terms changes with the layout and the number of threads.",
        f"{ACCUMULATING} *softmax log*sumexp",
        terms=summands,
    ),
    Unspecified(
        "That order, and the accumulator's width, decide whether a partial result is in range.",
        ACCUMULATING,
        leaves_range,
    ),
    Unspecified(
        "Eager's running mean makes NaN of an infinity, unless that comes last.",
        "var_mean std_mean",
        lambda case, got, _: case.operands[0].isinf().any(1) & ~got.isfinite(),
    ),
    Unspecified(
        "Eager's vector code overflows at half of the largest value, and its scalar code does not.",
        "cosh sinh",
        lambda _, got, wanted: wanted.isinf() & (size_of(got) > torch.finfo(got.dtype).max / 2),
    ),
    Unspecified(
        "Eager's vector code gives NaN if the quotient overflows, and its scalar code does not.",
        "fmod",
        quotient_overflows,
    ),
    Unspecified(
        "Among equal values, or NaNs, a median's index may be any.",
        "median nanmedian",
        point_to_equals,
    ),
    Unspecified("A sum may start from +0 or from its first term.", "*sum *mean", are_zeros),
    Unspecified(
        "Eager subtracts rounded terms of about the gradient's size, and keeps their errors.",
        "gelu_backward mish_backward silu_backward",
        terms=lambda case, _: size_of(case.operands[0]),
    ),
    Unspecified(
        "The same, for 1 + erf or 1 + tanh, which is then multiplied by the input.",
        "gelu",
        terms=lambda case, _: size_of(case.operands[0]) / 2,
    ),
    Unspecified(
        "The same, for terms of the gradient's size times 1 or the square of the result.",
        "tanh_backward",
        terms=lambda case, _: (
            size_of(case.operands[0]) * size_of(case.operands[1]).clamp(min=1) ** 2
        ),
    ),
    Unspecified(
        "The same, for a negative maximum and the logarithm, at most 1, that is added to it.",
        "logaddexp logaddexp2",
        terms=lambda case, _: (
            torch.maximum(*(x.real for x in operands_of(case))).clamp(-1, 0).abs()
        ),
    ),
    Unspecified(
        "The same, for the logit and its product with the target. It rounds those to 16 bits too.",
        "binary_cross_entropy_with_logits",
        terms=lambda case, wanted: (
            size_of(case.operands[0]) * (size_of(case.operands[1]) + 1) * coarseness(wanted)
        ),
    ),
    Unspecified(
        "On the CPU, eager rounds a partial product to float16, where it may overflow.",
        "mse_loss_backward sigmoid_backward",
        lambda case, got, wanted: (
            (wanted.isinf() | wanted.isnan() & (got == 0)) & (case.dtype is torch.float16)
        ),
    ),
    Unspecified(
        "C++ leaves undefined a cast to an integer that cannot hold the value.", "to", does_not_fit
    ),
    Unspecified(
        "Which parts of a complex overflow are infinite, and which NaN, varies with the kernel.",
        "*",
        complex_overflows,
    ),
    Unspecified(
        "For a NaN, eager's recurrence returns a variable that it has not set.",
        "special_*polynomial*",
        lambda case, *_: torch.as_tensor(case.settings.get("x", case.operands[0])).isnan(),
    ),
]


def is_subnormal(x, factor=1):
    """Or would be, if divided by the factor."""
    if not is_inexact(x):
        return torch.zeros_like(x, dtype=torch.bool)
    parts = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x[..., None]
    return ((parts.double().abs() < widest(x).tiny * factor) & (parts.double() != 0)).any(-1)


def has_subnormal(case, got, wanted):
    given = [is_subnormal(x, 2) for x in case.operands]  # Formulas halve them on the way.
    given = [x.any(1) if case.layout else x for x in given]
    numbers = [x for x in case.settings.values() if isinstance(x, float)]
    given += [is_subnormal(torch.tensor(x)) for x in numbers]
    return functools.reduce(operator.or_, (fitted(x, got) for x in given), is_subnormal(wanted))


LIMITS = {
    "xla": [
        Unspecified("XLA flushes subnormal floats to zero on the CPU.", "*", has_subnormal),
        Unspecified(
            "Its tanh is off by a few last places, and the input multiplies 1 - tanh².",
            "gelu_backward mish_backward",
            terms=lambda case, _: (
                size_of(case.operands[0]) * size_of(case.operands[1]).clamp(1, 10) ** 2
            ),
        ),
    ],
}
"""Where eager's answer is definite, and a backend's documented limit keeps it from giving that."""


def entries_for(case, backend):
    entries = [*UNSPECIFIED, *LIMITS.get(backend, ())]
    return [x for x in entries if any(fnmatch.fnmatch(case.family, y) for y in x.ops.split())]


def is_inexact(x):
    return x.is_floating_point() or x.is_complex()


def run(case, upload):
    """The case's results, each with its operands' first dimension first."""
    if case.layout is None:
        results = case.call(*map(upload, case.operands))
    elif case.layout == "columns":
        results = case.call(upload(case.operands[0], transposed=True), 0)
    else:
        results = case.call(upload(case.operands[0]), 1)
    return list(results) if isinstance(results, tuple) else [results]


def by_row(case, results):
    results = [x.cpu() for x in results]
    return [
        x.t() if case.layout == "columns" else x.reshape(-1) if not x.dim() else x for x in results
    ]


def as_given(x, transposed=False):
    return x.t().contiguous() if transposed else x


def padded(x, transposed=False):
    """Long enough that each element is in a whole vector."""
    return torch.cat([x, x[: -len(x) % 128]]) if x.dim() == 1 else as_given(x, transposed)


def with_gaps(x, transposed=False):
    """Eager's kernels take a strided operand one element at a time."""
    return torch.stack([as_given(x, transposed)] * 2, -1)[..., 0]


def widened(x, transposed=False):
    is_rounded = x.is_floating_point() or x.is_complex()
    return as_given(
        x.to(torch.promote_types(x.dtype, torch.float64)) if is_rounded else x, transposed
    )


def centred(x, transposed=False):
    """With the same variance, which eager now finds without subtracting large terms."""
    x = widened(x)
    return as_given(x - x.mean(1, keepdim=True), transposed)


def eager_answers(case):
    """From the vector loops, from the scalar ones, and in float64. None if eager refuses."""
    try:
        answers = [by_row(case, run(case, form)) for form in (padded, with_gaps)]
    except (RuntimeError, TypeError, OverflowError):
        return None
    answers[0] = [x[: len(y)] for x, y in zip(*answers, strict=True)]
    torch.set_default_dtype(torch.float64)  # For a function of integers.
    is_widest_variance = case.family in ("std", "var") and case.dtype is torch.float64
    try:
        return [*answers, by_row(case, run(case, centred if is_widest_variance else widened))]
    except RuntimeError:
        return [*answers, answers[0]]
    finally:
        torch.set_default_dtype(torch.float32)


def size_of(x):
    return x.to(torch.complex128).abs() if x.is_complex() else x.double().abs()


def is_identical(a, b):
    if a.is_complex():
        return is_identical(a.real, b.real) & is_identical(a.imag, b.imag)
    if not a.is_floating_point():
        return a == b
    a, b = a.double(), b.double()
    return (a.isnan() & b.isnan()) | ((a == b) & (a.signbit() == b.signbit()))


def distance(a, b):
    """Infinite between the two zeros, and from a NaN or an infinity to anything else."""
    if a.is_complex():
        return torch.maximum(distance(a.real + 0, b.real + 0), distance(a.imag + 0, b.imag + 0))
    gap = (a.double() - b.double()).abs()
    return torch.where(is_identical(a, b), 0, torch.where(gap > 0, gap, torch.inf))


def last_place(size, info):
    return (
        size.nan_to_num(0, 0).clamp(min=info.tiny).log2().floor().clamp(max=1023).exp2() * info.eps
    )


def agrees(case, got, vector, scalar, precise, backend):
    """For each element, whether it is eager's."""
    same = is_identical(got, vector) | is_identical(got, scalar)
    if same.all():
        return same
    entries = entries_for(case, backend)
    for entry in (x for x in entries if x.where):
        same = same | fitted(entry.where(case, got, vector), got)
    if not is_inexact(got):
        return same
    terms = [size for x in entries if x.terms and (size := x.terms(case, vector)) is not None]
    is_real = not any(x.is_complex() for x in (got, *case.operands))
    if case.family in EXACTLY_ROUNDED and is_real and not terms:
        return same
    slack = last_place(size_of(vector), torch.finfo(got.dtype))
    slack *= ULPS_IN_16_BITS if got.itemsize == 2 else ULPS
    for size in terms:
        slack = torch.maximum(slack, ULPS * last_place(fitted(size, got), widest(got)))
    for answer in (vector, scalar):
        own_error = distance(answer, precise.to(torch.promote_types(answer.dtype, torch.float64)))
        is_as_good = own_error.isfinite() & (distance(got, precise) <= own_error + slack)
        same = same | (distance(got, answer) <= slack) | is_as_good
    return same


def fitted(x, like):
    return x[:, None] if x.dim() == 1 and like.dim() == 2 else x


def with_subnormals_flushed(case):
    torch.set_flush_denormal(True)
    try:
        return eager_answers(case)
    finally:
        torch.set_flush_denormal(False)


def difference(case, results, answers, backend):
    for place, got in enumerate(by_row(case, results)):
        vector, scalar, precise = (x[place] for x in answers)
        if (got.dtype, got.shape) != (vector.dtype, vector.shape):
            return f"{got.dtype} {[*got.shape]}, and eager has {vector.dtype} {[*vector.shape]}"
        same = agrees(case, got, vector, scalar, precise, backend)
        if backend == "xla" and not same.all():  # Its limit also holds for values on the way.
            same |= agrees(case, got, *(x[place] for x in with_subnormals_flushed(case)), backend)
        if len(wrong := (~same).nonzero()):
            examples = dict.fromkeys(
                example(case, tuple(i), got, vector) for i in wrong[:: len(wrong) // 3 + 1].tolist()
            )
            return f"{len(wrong)} of {got.numel()}: {'; '.join(examples)}"
    return None


def example(case, index, got, wanted):
    def shown(x):
        return (
            f"{x.item():.{17 if x.dtype is torch.float64 else 9}g}"
            if x.is_floating_point() or x.is_complex()
            else str(x.item())
        )

    if case.layout is None:
        given = ", ".join(shown(x[index] if x.dim() else x) for x in case.operands)
    else:
        row = case.operands[0][index[0]]
        extremes = row[size_of(row).argsort()[[0, -2, -1]]]
        given = f"row {index[0]} with {', '.join(map(shown, extremes))}"
    return f"({given}) gives {shown(got[index])}, not {shown(wanted[index])}"


left_to_pytorch = set()
"""Ops that the backend declined at least once, so that eager's kernel gave the answer."""


def differences(batch, backend):
    """Run (case, answers) pairs as one graph. Gives a description or None for each.

    If the graph fails, halves find the case at fault.
    """
    uploaded = {}

    def upload(x, transposed=False):
        if (id(x), transposed) not in uploaded:
            uploaded[id(x), transposed] = as_given(x, transposed).to(LAZY)
        return uploaded[id(x), transposed]

    torch_lazy.metrics.reset()
    try:
        results = [run(case, upload) for case, _ in batch]
        torch_lazy.mark_step(wait=True)
        if count("ExecuteInterpreted") or not count("ExecuteCompiled"):
            raise RuntimeError("it was not compiled")
        left_to_pytorch.update(fallbacks())
    except Exception as error:
        failure = f"raised {type(error).__name__}: {' '.join(str(error).split())[:300]}"
    else:
        pairs = zip(batch, results, strict=True)
        return [difference(case, got, answers, backend) for (case, answers), got in pairs]
    results = None
    use("interpreter")
    with contextlib.suppress(Exception):
        torch_lazy.mark_step(wait=True)
    use(backend)
    if len(batch) == 1:
        return [failure]
    halves = batch[: len(batch) // 2], batch[len(batch) // 2 :]
    found = [text for half in halves for text in differences(half, backend)]
    return found if any(found) else [f"together with others, {failure}"] * len(batch)


@contextlib.contextmanager
def scalar_loops(backend):
    """Inductor's code for loops that it does not vectorise, with each number as an input."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(Numbers, "has_varied", lambda *_: True))
        if backend == "inductor":
            from torch._inductor.codegen.cpp import TilingSelect

            select = TilingSelect.select_tiling
            untiled = mock.patch.object(
                TilingSelect, "select_tiling", lambda *args: ([], [], *select(*args)[2:])
            )
            stack.enter_context(untiled)
        yield


def sweep(backend, chosen):
    """For each of the numbered cases that eager takes: its name, and how the backend differs."""
    use(backend)
    torch_lazy.config.check = "off"
    # An op that fails the compile is a fault, and is not to be left to PyTorch.
    with mock.patch.object(jobs, "MAX_UNCOMPILED_OPS", 0), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        answered = ((name, (case, eager_answers(case))) for name, case in chosen.items())
        taken = (each for each in answered if each[1][1])
        while batch := dict(itertools.islice(taken, CASES_PER_GRAPH)):
            yield from zip(batch, differences(list(batch.values()), backend), strict=True)
            cuts.cache.clear()


def share_of(dtypes, share, seed, only=("*",)):
    """Cases by their names, which a seed and a number make unique."""
    chooser = random.Random(seed)
    return {
        f"{seed}/{number} {case}": case
        for dtype in dtypes
        for number, case in enumerate(cases(dtype, seed))
        if chooser.random() < share and any(fnmatch.fnmatch(case.family, x) for x in only)
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="inductor")
    parser.add_argument("--share", type=float, default=1.0, help="the part of the cases to run")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", default=["*"], help="patterns for the ops' names")
    parser.add_argument("--dtypes", nargs="+", type=vars(torch).get, default=DTYPES)
    parser.add_argument("--loops", nargs="+", choices=LOOPS, default=LOOPS)
    parser.add_argument("--results", type=Path, help="a log; cases that pass in it are skipped")
    options = parser.parse_args()
    log = options.results or Path(os.devnull)
    log.touch()
    logged = dict(map(json.loads, log.read_text().splitlines()))
    found = {}
    for loops in options.loops:
        seed = len(LOOPS) * options.seed + LOOPS.index(loops)
        chosen = share_of(options.dtypes, options.share, seed, options.only)
        found |= {name: None for name in chosen if logged.get(name, "") is None}
        with (
            tempfile.TemporaryDirectory() as torch_lazy.config.cache_dir,
            scalar_loops(options.backend) if loops == "scalar" else contextlib.nullcontext(),
            log.open("a", buffering=1) as file,
        ):
            rest = {name: case for name, case in chosen.items() if name not in found}
            for name, text in sweep(options.backend, rest):
                found[name] = text
                print(json.dumps([name, text]), file=file)
                if text:
                    print(f"{name}: {text}", flush=True)
    failed = sum(map(bool, found.values()))
    print("Left to PyTorch:", *sorted(left_to_pytorch) or ["nothing"])
    print(f"{failed} of {len(found)} cases differ")
    return failed > 0 or not found


if __name__ == "__main__":
    sys.exit(main())
