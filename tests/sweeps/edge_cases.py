"""Calls of every pointwise op and reduction on edge values, for `sweep_edges.py`.

The ops are those that PyTorch tags as such, and those that it forgets to. Each is called by its
schema, so a new op joins the sweep by itself.
"""

import functools
import math
import random
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tag

from torch_lazy._torch.dispatch import names_with_kernel, op_named, schema_of

DTYPES = (
    torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.int64, torch.int32,
    torch.int16, torch.int8, torch.uint8, torch.bool, torch.complex64, torch.complex128,
)  # fmt: skip
DIFFERENTIABLE = [x for x in DTYPES if x.is_floating_point or x.is_complex]
CAST_ONLY = (torch.float8_e4m3fn, torch.float8_e5m2, torch.uint16, torch.uint32, torch.uint64)

UNTAGGED_POINTWISE = (
    "complex", "elu_backward", "floor_divide", "hardshrink_backward", "hardsigmoid_backward",
    "hardswish", "hardswish_backward", "hardtanh_backward", "huber_loss", "huber_loss_backward",
    "leaky_relu_backward", "mish_backward", "mse_loss", "mse_loss_backward", "polar", "rsub",
    "smooth_l1_loss", "smooth_l1_loss_backward", "soft_margin_loss", "soft_margin_loss_backward",
    "softplus_backward", "softshrink_backward", "binary_cross_entropy_with_logits",
)  # fmt: skip
UNTAGGED_REDUCTIONS = (
    "_log_softmax", "_safe_softmax", "_softmax", "cummax", "cummin", "cumprod", "cumsum",
    "hash_tensor", "logcumsumexp", "median", "nanmean", "nanmedian",
)  # fmt: skip
# These return no tensor, draw random numbers, or reach the backend only as other ops in the list.
LEFT_OUT = ("equal", "rrelu", "clip", "max.other", "min.other", "positive", "true_divide", "norm")

COMPOSITES = {
    "isclose": lambda x, y: torch.isclose(x, y),
    "log_sigmoid": lambda x: F.logsigmoid(x),
    "log_sigmoid_backward": lambda grad, x: gradient(F.logsigmoid, grad, x),
    "prelu": lambda x: F.prelu(x, x.new_full((1,), 0.25)),
    "softsign": lambda x: F.softsign(x),
}

INF, NAN = math.inf, math.nan
# Each is also among the edge values, there rounded to the dtype.
FLOATS = (0.1, -0.1, 1e-4, math.pi, -math.pi, -2.5)
INTEGERS = (2, 3, -1, -7, 10, 0, 1)
EXTREMES = (
    INF, -INF, NAN, 0.0, -0.0, 1e-40, -1e-8, 1e5, 1e30, -1e300, 255, 300, -129, 2**24 + 1,
    2**31, -(2**40) - 1, 2**63 - 1, True, False, 0.5 - 2j,
)  # fmt: skip
EXPONENTS = (0, 1, 2, 3, 4, 7, 31, 70, -1, -2, -3, -20, 0.5, -0.5, 1.5, 2.0, -1.0, 1 / 3)
CHOICES = {
    "alpha": (1, 3, -0.3), "approximate": ("none", "tanh"), "beta": (1, 0.3), "correction": (1, 0),
    "decimals": (0, 2, -1), "delta": (1.0, 0.3), "eps": (None, 1e-3, 0.7), "input_scale": (1, 0.6),
    "is_result": (False, True), "lambd": (0.5, 0.1), "nan": (None, -0.0), "p": (1, 3),
    "ord": (2, 1, 0, INF, -INF, 3, -1, 0.5), "posinf": (None, 5.0), "reduction": (0,),
    "rounding_mode": ("floor", "trunc"), "scale": (1, 1.7), "self_is_result": (False,),
    "half_to_float": (False,), "n": (1, 0, 2, 5), "value": (1, -0.3, 3),
}  # fmt: skip
"""For arguments that set an op up. Any other number is an operand, and takes edge values."""

DIVISIONS = ("div", "floor_divide", "fmod", "remainder", "gcd", "lcm")
ROW_LENGTHS = {"rows": 37, "columns": 37, "short rows": 5, "long rows": 1100, "all": 37}


@dataclass
class Case:
    name: str
    call: Callable
    operands: list[torch.Tensor]
    settings: dict
    """The arguments that are not tensors."""
    layout: str | None = None
    """For a reduction, a key of ROW_LENGTHS. Its operand has a row for each result."""

    @property
    def family(self):
        return self.name.partition(".")[0]

    @property
    def dtype(self):
        return self.operands[0].dtype

    def __str__(self):
        types = [f"{str(x.dtype)[6:]}{'' if x.dim() else '[]'}" for x in self.operands]
        settings = [f"{name}={value}" for name, value in self.settings.items()]
        return f"{self.name}({', '.join([*types, *settings, *filter(None, [self.layout])])})"


def gradient(function, grad, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(function(x), x, grad)[0]


@functools.cache
def edges(dtype):
    if dtype is torch.bool:
        return torch.tensor([False, True])
    if dtype.is_complex:
        parts = torch.tensor([0.0, -0.0, 1, -1, 0.3, -2.5, 1e-10, 50, 1e25, INF, -INF, NAN])
        return torch.view_as_complex(torch.cartesian_prod(parts, parts)).to(dtype)
    if not dtype.is_floating_point:
        info = torch.iinfo(dtype)
        sizes = [0, 1, 2, 3, 7, 8, 10, 31, 32, 63, 64, 100, 127, 128, 255, 256, 46341, 2**24 + 1]
        sizes += [2**31, 2**53 + 1, info.max // 2 + 1, info.max - 1, info.max, -info.min]
        signed = {each for size in sizes for each in (size, -size)}
        return torch.tensor(sorted(x for x in signed if info.min <= x <= info.max), dtype=dtype)
    info = torch.finfo(dtype)
    sizes = [0, info.tiny * info.eps, info.tiny, info.tiny**0.6, info.eps / 8, 1e-4, 0.1, 0.5]
    sizes += [1 - info.eps / 2, 1, 1 + info.eps, 1.5, 2, 2.5, 3, math.pi, 6, 7, 20, 100, 255.5]
    sizes += [math.log(info.max) + 0.3, 0.5 / info.eps + 0.5, 2 / info.eps, 2.0**31, 1e10, 2.0**63]
    sizes += [info.max**0.6, info.max, INF]
    return torch.tensor([*sizes, *(-float(x) for x in sizes), NAN], dtype=torch.float64).to(dtype)


def ordinary(dtype, count, generator, spread=0.0):
    """Random values, whose sizes range over about `spread` powers of ten either way."""
    wide = torch.complex128 if dtype.is_complex else torch.float64
    values = 3 * torch.randn(count, dtype=wide, generator=generator)
    values *= 10 ** (spread * (2 * torch.rand(count, generator=generator) - 1))
    if dtype is torch.bool:
        return values > 0
    return (
        values.to(dtype) if dtype.is_floating_point or dtype.is_complex else values.long().to(dtype)
    )


@functools.cache
def operand(dtype, position, seed):
    """Between them, the first two positions hold every pair of a real dtype's edge values."""
    generator = torch.Generator().manual_seed(seed * 8 + position)
    values, side = edges(dtype), len(edges(torch.float32))
    picks = torch.arange(side * side)
    if position > 1 or dtype.is_complex:
        picks = torch.randint(len(values), picks.shape, generator=generator)
    picks = (
        picks // side
        if position == 1 and not dtype.is_complex
        else picks % side
        if len(values) <= side
        else picks
    ) % len(values)
    parts = [values[picks], *(ordinary(dtype, 601, generator, spread) for spread in (0, 8))]
    # The same order for every operand. It decides which values fall in a loop's tail.
    whole = torch.cat(parts)
    return whole[torch.randperm(len(whole), generator=generator.manual_seed(seed))]


@functools.cache
def rows(dtype, length, seed):
    """Each edge value alone, twice among ordinary values, and beside another edge value."""
    generator = torch.Generator().manual_seed(seed)
    values = edges(dtype)
    alone = values[:, None].repeat(1, length)
    among = ordinary(dtype, 3 * alone.numel(), generator).view(-1, length)
    for each in (
        values.repeat(3),
        values.repeat(3),
        values[torch.randperm(len(values), generator=generator)],
    ):
        places = torch.randint(length, (len(each),), generator=generator)
        among[torch.arange(len(each)), places] = each
    others = values.roll(len(values) // 2)[:, None]
    pairs = torch.where(torch.rand(alone.shape, generator=generator) < 0.5, alone, others)
    offset = (ordinary(dtype, 4 * length, generator) + 100).to(dtype).view(-1, length)
    return torch.cat([alone, among, pairs, offset])


@functools.cache
def tagged(tag, untagged):
    """The pure ops that have the tag or one of the names, by their names with overload."""
    composites = ("ExplicitAutograd", "ExplicitAutogradNonFunctional", "ImplicitAutograd")
    keys = ["CPU", *(f"Composite{each}" for each in composites)]
    found = {}
    for full_name in sorted(x for key in keys for x in names_with_kernel(key)):
        name = full_name.removeprefix("aten::")
        family = name.partition(".")[0]
        if name == full_name or {name, family} & {*LEFT_OUT}:
            continue
        op = op_named(full_name)
        takes_tensor = any(str(x.type) == "Tensor" for x in schema_of(op).arguments)
        if (tag in op.tags or family in untagged) and takes_tensor and not schema_of(op).is_mutable:
            found[name] = op
    return found.items()


def settings_for(family, arguments, chooser):
    """A few sets of values for an op's arguments that are not tensors."""
    columns = {}
    for each in arguments:
        kind, name = str(each.type), each.name
        is_operand = "number" in kind and (name not in CHOICES or family == "masked_fill")
        if family == "pow" and name == "exponent":
            columns[name] = [*EXPONENTS, chooser.choice(EXTREMES)]
        elif is_operand:
            columns[name] = [chooser.choice(x) for x in (FLOATS, INTEGERS, EXTREMES)]
            if family == "pow":
                columns[name] += [2, 1, 10.0]
        elif name in CHOICES:
            columns[name] = CHOICES[name]
    count = max(map(len, columns.values()), default=1)
    return [{name: x[i % len(x)] for name, x in columns.items()} for i in range(count)]


def by_name(op, names, settings, *tensors):
    given = settings | dict(zip(names, tensors, strict=True))
    arguments = schema_of(op).arguments
    # Only a positional argument may be called `self`.
    args = [given.get(x.name, x.default_value) for x in arguments if not x.kwarg_only]
    return op(
        *args, **{x.name: given[x.name] for x in arguments if x.kwarg_only and x.name in given}
    )


def divisible(case):
    """Integers without a zero divisor, or a lowest value over -1 where that would trap."""
    operands = case.operands
    if case.family != "floor_divide" and "floor" not in case.settings.values():
        is_wide = [x.dtype in (torch.int32, torch.int64) for x in operands]
        operands = [
            x.clamp(min=-torch.iinfo(x.dtype).max) if wide else x
            for x, wide in zip(operands, is_wide, strict=True)
        ]
    if "other" in case.settings:
        return operands
    *dividend, divisor = operands
    is_bad = (divisor if divisor.dim() else divisor.to(case.dtype)) == 0
    return [*dividend, divisor.masked_fill(is_bad if dividend else is_bad | (divisor == -1), 1)]


def made_safe(case):
    """Without the operands on which eager raises, traps or takes hours."""
    operands, numbers = list(case.operands), case.settings
    is_inexact = any(x.is_floating_point() or x.is_complex() for x in operands)
    if case.family in DIVISIONS and not is_inexact:
        operands = divisible(case)
    if "polynomial" in case.family and "n" not in numbers:
        operands[-1] = (
            (torch.arange(operands[-1].numel()) % 9 - 1)
            .to(operands[-1].dtype)
            .view_as(operands[-1])
        )
    if case.family in ("special_zeta", "polygamma") and operands[-1].is_floating_point():
        operands[-1] = operands[-1].masked_fill(operands[-1] < -1000, -INF)
    case.operands = operands
    return case


def pointwise_cases(dtype, seed):
    for name, op in tagged(Tag.pointwise, UNTAGGED_POINTWISE):
        chooser = random.Random(f"{name} {dtype} {seed}")
        family, arguments = name.partition(".")[0], schema_of(op).arguments
        if ("backward" in family or "loss" in family) and dtype not in DIFFERENTIABLE:
            continue
        names = [
            x.name
            for x in arguments
            if str(x.type) == "Tensor" or (family == "clamp" and "Tensor" in str(x.type))
        ]
        others = [x for x in arguments if x.name not in names]
        tensors = [
            operand(torch.bool if each in ("condition", "mask") else dtype, i, seed)
            for i, each in enumerate(names)
        ]
        all_settings = settings_for(family, others, chooser)
        forms = [(tensors, each) for each in all_settings]
        if len(names) > 1 and not family.startswith("special") and "backward" not in family:
            second = operand(chooser.choice(DTYPES[:10]), len(names) - 1, seed)
            single = operand(chooser.choice([dtype, torch.float64, torch.int64]), 1, seed)
            for last in (second, single[chooser.randrange(len(single))].clone()):
                forms.append(([*tensors[:-1], last], chooser.choice(all_settings)))
        for operands, settings in forms:
            yield Case(name, functools.partial(by_name, op, names, settings), operands, settings)
        # Python's operators pass a number in a tensor's place.
        if family in ("add", "sub", "mul", "div", "floor_divide") and len(names) == 2:
            for numbers in (FLOATS, INTEGERS, EXTREMES):
                settings = chooser.choice(all_settings) | {"other": chooser.choice(numbers)}
                call = functools.partial(by_name, op, names[:1], settings)
                yield Case(name, call, tensors[:1], settings)
    for name, call in COMPOSITES.items():
        yield Case(
            name, call, [operand(dtype, i, seed) for i in range(call.__code__.co_argcount)], {}
        )
    for i, target in enumerate([*DTYPES, *CAST_ONLY]):
        # A length of its own keeps each cast out of loops that another dtype has made scalar.
        x, call = (
            operand(dtype, 0, seed)[i + 1 :].clone(),
            functools.partial(torch.Tensor.to, dtype=target),
        )
        if target is not dtype:
            yield Case("to", call, [x], {"dtype": target})


def reduce_along(op, settings, x, dim):
    kind = next((str(x.type) for x in schema_of(op).arguments if x.name == "dim"), "")
    return by_name(op, ["self"], settings | {"dim": [dim] if "List" in kind else dim}, x)


def reduction_cases(dtype, seed):
    for name, op in tagged(Tag.reduction, UNTAGGED_REDUCTIONS):
        chooser = random.Random(f"{name} {dtype} {seed}")
        arguments = schema_of(op).arguments
        if any(x.name == "unbiased" for x in arguments):
            continue  # The same kernels as with `correction`.
        has_dim = any(x.name == "dim" for x in arguments)
        for i, settings in enumerate(settings_for(name, arguments, chooser)):
            layouts = [*ROW_LENGTHS][:4] if has_dim else ["all", "all"]
            if i:
                layouts = [chooser.choice(layouts)]
            elif has_dim:
                layouts = [*layouts[:2], chooser.choice(layouts[2:])]
            for layout in layouts:
                x = rows(dtype, ROW_LENGTHS[layout], seed)
                x = x[chooser.randrange(len(x))][None].clone() if layout == "all" else x
                yield Case(
                    name, functools.partial(reduce_along, op, settings), [x], settings, layout
                )


def cases(dtype, seed):
    return [*map(made_safe, pointwise_cases(dtype, seed)), *reduction_cases(dtype, seed)]
