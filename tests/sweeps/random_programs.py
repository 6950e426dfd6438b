"""Seeded random programs, as lines of Python that are tried on eager tensors as they are drawn."""

import dataclasses
import math
import random
import re

import torch
import torch.nn.functional as F

SIZES = (1, 2, 3, 4, 4, 5, 6, 8, 8, 16, 17, 33)
MAX_ELEMENTS = 6000
COSTLY_SHARE = 0.05
"""How often a step takes a form that needs many seconds to compile."""
FLOATS = ("float32",) * 6 + ("float64", "bfloat16", "float16")
INTEGERS = ("int64", "int64", "int32", "int16", "int8", "uint8")
DTYPES = (*FLOATS, *INTEGERS, "bool")


@dataclasses.dataclass(frozen=True)
class Line:
    name: str
    source: str
    rounds: bool
    """Whether a float result may differ from eager's by rounding."""

    @property
    def reads(self):
        return re.findall(r"\b[xv]\d+\b", self.source)


@dataclasses.dataclass(frozen=True)
class Program:
    seed: int
    inputs: dict
    lines: tuple
    outputs: tuple
    differentiates: bool

    def __str__(self):
        inputs = (f"{k}: {x.dtype} {[*x.shape]} {x.stride()}" for k, x in self.inputs.items())
        lines = (f"{line.name} = {line.source}" for line in self.lines)
        end = f"return {', '.join(self.outputs)}" + " and gradients" * self.differentiates
        return "\n    ".join([f"seed {self.seed}", *inputs, *lines, end])

    def values(self, device, disturb=None):
        """Every variable. `disturb(line, value)` gives what to use in place of a line's value."""
        values = {name: x.clone().to(device) for name, x in self.inputs.items()}
        for x in values.values():
            x.requires_grad_(self.differentiates and x.is_floating_point())
        for line in self.lines:
            value = evaluate(line.source, values, device)
            values[line.name] = disturb(line, value) if disturb else value
        return values

    def run(self, device, disturb=None):
        """The outputs, the inputs as they end up, and the gradients. All else is dead."""
        values = self.values(device, disturb)
        outputs, inputs = ([values[x] for x in names] for names in (self.outputs, self.inputs))
        results = outputs + inputs
        if ends := [x for x in outputs if x.requires_grad]:
            slopes = [_slopes(x).to(device) for x in ends]
            leaves = [x for x in inputs if x.requires_grad]
            results += torch.autograd.grad(ends, leaves, slopes, allow_unused=True)
        return [x.detach() for x in results if x is not None]


def _slopes(x):
    return torch.arange(x.numel()).mul(1.37).cos().reshape(x.shape).to(x.dtype)


def evaluate(source, values, device):
    return eval(source, {"torch": torch, "F": F, "device": device, "inf": math.inf}, values)


def program_for(seed):
    draft = _Draft(seed)
    differentiates = draft.random() < 0.3
    length = draft.choice([2, 3, 3, 3, 4, 4, 6])
    while len(draft.lines) < length:
        draft.extend(may_write=not differentiates)
    read = {name for line in draft.lines for name in line.reads}
    outputs = [x.name for x in draft.lines if x.name not in read or draft.random() < 0.1]
    inputs = {name: x for name, x in draft.inputs.items() if name in read}
    program = Program(seed, inputs, tuple(draft.lines), tuple(outputs), differentiates)
    try:
        program.run("cpu")
    except RuntimeError:  # An op has no gradient.
        return dataclasses.replace(program, differentiates=False)
    return program


class _Draft(random.Random):
    """A program so far. A step reads `x`, whose eager value is `t`."""

    def __init__(self, seed):
        super().__init__(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.inputs, self.values, self.lines = {}, {}, []
        shape = self.choices(SIZES, k=self.choice([1, 2, 2, 3, 3, 4, 4]))
        while math.prod(shape) > MAX_ELEMENTS // 4:
            shape[self.randrange(len(shape))] = self.randint(1, 4)
        self.last = self.new(shape, getattr(torch, self.choice(FLOATS * 4 + DTYPES)))
        if self.random() < 0.2:
            self.x, self.t = self.last, self.values[self.last]
            self.add(f"{self.range(self.t.numel())}.reshape({shape})", rounds=False)

    def new(self, shape, dtype=None, below=None):
        """An input: like `t` unless a dtype is given, or indices."""
        data = torch.randn(tuple(shape), generator=self.generator)
        dtype = torch.int64 if below else dtype or self.t.dtype
        if below:
            data = (data * 1000).long() % below
        elif not dtype.is_floating_point or self.random() < 0.15:
            data = (data * self.choice([2, 2, 50])).long()  # These have ties.
        if data.dim() > 1 and self.random() < 0.2:
            data = data.movedim(1, -1).contiguous().movedim(-1, 1)
        return self.given(data.to(dtype))

    def given(self, data):
        name = f"x{len(self.inputs)}"
        self.inputs[name], self.values[name] = data, data.clone()
        return name

    def extend(self, may_write):
        self.x = self.last if self.random() < 0.85 else self.choice([*self.values])
        self.t = self.values[self.x]
        family = self.choice([each for each in FAMILIES if may_write or each is not writes])
        try:
            exact, rounding = family(self)
            source = self.choice([*exact, *rounding])
            self.add(source, rounds=source in rounding)
        except (RuntimeError, IndexError, ValueError, TypeError, AssertionError):
            pass  # Eager refuses it for this shape or dtype.

    def add(self, source, rounds):
        value = evaluate(source, self.values, "cpu")
        if 0 < value.numel() <= MAX_ELEMENTS:
            self.last = f"v{len(self.lines)}"
            self.values[self.last] = value
            self.lines.append(Line(self.last, source, rounds))

    def dim(self):
        return self.randrange(-self.t.dim(), self.t.dim())

    def dims(self):
        return self.sample(range(self.t.dim()), self.randint(1, self.t.dim()))

    def flag(self):
        return self.random() < 0.5

    def dtype(self, names=DTYPES):
        return f"torch.{self.choice(names)}"

    def range(self, size):
        start, step = self.choice([0, 0, 1, -3, 250]), self.choice([1, 1, 2, -1, 7])
        kind = self.dtype(("int64", "int64", "int32", "float32"))
        return f"torch.arange({start}, {start + size * step}, {step}, dtype={kind}, device=device)"

    def other(self):
        """Something that broadcasts to `t`."""
        shape = self.t.shape
        alike = [
            name
            for name, x in self.values.items()
            if x.dim() <= len(shape)
            and all(a in (1, b) for a, b in zip(x.shape[::-1], shape[::-1], strict=False))
        ]
        if self.random() < 0.5:
            return self.choice(alike)
        if shape and self.random() < 0.3:
            return self.range(shape[-1])
        return self.new([n if self.random() < 0.7 else 1 for n in shape])

    def resized(self, dim, size):
        shape = [*self.t.shape]
        shape[dim] = size
        return shape


# A family gives the steps whose results are exact, and those that may round differently.


def layouts(d):
    x, t, dim = d.x, d.t, d.dim()
    wider = [d.choice([2, 4, 17]) if n == 1 else n for n in t.shape]
    order = d.sample(range(t.dim()), t.dim())
    return [
        *[f"{x}.permute({order})"] * 3,
        f"{x}.permute({order}).contiguous()",
        f"{x}.expand({wider})",
        f"{x}.expand({[d.choice([2, 4]), *t.shape]})",
        f"{x}.narrow({dim}, 0, 1).expand_as({x})",
        f"{x}.reshape({d.sample(t.shape, t.dim())})",
        f"{x}.flatten({dim})",
        f"{x}.unsqueeze({dim})",
        f"{x}.select({dim}, {d.randrange(t.shape[dim])})",
        f"{x}[..., {d.randint(0, 2)}::{d.randint(1, 3)}]",
        f"{x}.unfold({dim}, {d.randint(1, 3)}, {d.randint(1, 2)})",
        f"{x}.diagonal({d.randint(-1, 1)})",
        f"{x}.contiguous(memory_format=torch.channels_last)",
        f"{x}.clone()",
    ], []


def moves(d):
    x, dim = d.x, d.dim()
    edges = [d.randint(-1, 2) for _ in range(d.choice([2, 4]))]
    mode = d.choice(["reflect", "replicate", "circular"])
    return [
        f"{x}.flip({d.dims()})",
        f"{x}.roll({d.randint(-5, 5)}, {d.choice([dim, None])})",
        f"{x}.repeat({[d.randint(1, 2) for _ in d.t.shape]})",
        f"{x}.repeat_interleave(2, {dim})",
        f"torch.cat([{x}, {d.other()}.expand_as({x})], {dim})",
        f"torch.stack([{x}, {x}.flip({dim})], {d.dim()})",
        f"F.pad({x}, {edges}, value={d.choice([0, 1, 0.1])})",
        f"F.pad({x}, {[abs(n) for n in edges]}, '{mode}')",
        f"{x}.{d.choice(['tril', 'triu'])}({d.randint(-1, 1)})",
        f"F.pixel_shuffle({x}, 2)",
    ], []


def casts(d):
    x = d.x
    # The cast of a float that an integer cannot hold is unspecified.
    tame = f"{x}.nan_to_num().clamp(0, 100)" if d.t.is_floating_point() else x
    return [
        *[f"{x}.to({d.dtype(FLOATS[5:])})"] * 2,
        f"{x}.to({d.dtype(FLOATS[5:])}).float()",
        f"{tame}.to({d.dtype(INTEGERS)})",
        f"{tame}.to({d.dtype(INTEGERS)}).to({d.dtype()})",
        f"{x}.bool().to({d.dtype()})",
    ], []


def dtype_views(d):
    x, t = d.x, d.t
    # So are the bits of a NaN, and the sign of a zero that was chosen among zeros.
    plain = f"torch.where({x}.abs() > 0, {x}, 1)" if t.is_floating_point() else x
    plain = x if x in d.inputs else plain
    same = {1: "torch.int8", 2: "torch.int16", 4: "torch.int32", 8: "torch.int64"}[t.itemsize]
    return [
        f"{plain}.view({same})",
        f"{plain}.view({d.dtype(INTEGERS)})",
        f"{plain}.view({d.dtype(INTEGERS)}).clone()",
        f"{x}.view({d.dtype(INTEGERS)}).clone().view({t.dtype})",
        f"torch.view_as_real(torch.view_as_complex({x}.unflatten(-1, (-1, 2))).clone())",
    ], []


def constants(d):
    x, shape, dim = d.x, [*d.t.shape], d.dim()
    full = (
        f"torch.full({shape}, {d.choice([0, 1, 1.5, 0.1, 100])}, dtype={d.dtype()}, device=device)"
    )
    steps = d.range(shape[-1])
    return [
        f"{x} {d.choice('+*<')} {full}",
        f"{x} + {full}.to({d.dtype()})",
        f"{x} {d.choice('+-*>')} {steps}",
        f"{x} + {steps}.long().to({d.dtype()})",
        f"{x} * ({steps}[:, None] - {steps}).long().to({d.dtype()})[{d.randrange(shape[-1])}]",
        f"torch.zeros_like({x}) * {x}",
    ], [f"{x} + {full}.cumsum({dim}, dtype={d.dtype(DTYPES[:-1])})"]


def integers(d):
    if d.t.is_floating_point():
        raise TypeError
    x, n = d.x, d.choice([2, 3, 7, -3, 100])
    large = d.choice([1103515245, 65537, 127] + [6364136223846793005] * (d.t.itemsize == 8))
    return [
        f"{x} % {n}",
        f"{x} // {n}",
        f"{x}.fmod({n})",
        f"{x}.div({n}, rounding_mode='trunc')",
        f"({x} * {large} + 12345) % {n}",
        f"({x} - {abs(n)}).abs()",
        f"({n} - {x}).clamp(-2, 5) // 2",
        f"{x} {d.choice(['&', '^', '>>', '<<'])} 3",
        f"{x} * {x}",
    ], []


def pointwise(d):
    x, y = d.x, d.other()
    function = d.choice(["gelu", "silu", "softplus", "elu", "mish", "logsigmoid"])
    return [
        f"{x} {d.choice('+-*')} {y}",
        f"{x} {d.choice(['==', '<', '>='])} {y}",
        f"torch.{d.choice(['maximum', 'minimum'])}({x}, {y})",
        f"torch.where({y} > 0, {x}, {d.choice([y, 0, 2])})",
        f"{x}.{d.choice(['relu', 'relu', 'abs', 'neg', 'floor', 'sign'])}()",
    ], [
        f"{x} * {d.choice([0.1, 3, 0.5, -2])}",
        f"{x} / ({y}.abs() + 1.5)",
        f"F.{function}({x})",
        f"{x}.clamp(-9, 9).{d.choice(['sin', 'erf', 'tanh', 'sigmoid', 'exp', 'atan'])}()",
    ]


def extrema(d):
    x, dim, end = d.x, d.dim(), d.choice(["max", "min"])
    return [
        *[f"{x}.arg{end}()"] * 2,
        f"{x}.arg{end}({dim}, keepdim={d.flag()})",
        f"{x}.{end}({dim}, keepdim={d.flag()})[{d.randint(0, 1)}]",
        f"{x}.a{end}({d.dims()}, keepdim={d.flag()})",
        f"{x}.{end}()",
        f"{x} == {x}.a{end}({dim}, keepdim=True)",
        f"{x}.gather({dim}, {x}.arg{end}({dim}, keepdim=True))",
        f"{x}.cum{end}({dim})[{d.randint(0, 1)}]",
        f"{x}.sort(dim={dim}, stable=True, descending={d.flag()})[{d.randint(0, 1)}]",
    ], []


def sums(d):
    x, dim = d.x, d.dim()
    # Eager's norm of a single element is just its rounding error, over the root of epsilon.
    epsilon = 1 if d.t.shape[-1:] == (1,) else 1e-5
    return [f"({x} > 0).{d.choice(['any', 'all', 'sum'])}({dim})"], [
        f"{x}.sum({d.dims()}, keepdim={d.flag()})",
        f"{x}.mean({d.dims()}, keepdim={d.flag()})",
        f"{x}.cumsum({dim})",
        f"{x}.var({dim}, correction=0)",
        f"{x}.logsumexp({dim})",
        f"F.layer_norm({x}, {[*d.t.shape[-1:]]}, eps={epsilon})",
    ]


def indexing(d):
    x, dim = d.x, d.randrange(d.t.dim())
    size = d.t.shape[dim]
    count = d.randint(1, size)
    # What is left where two writes meet is unspecified, so only sums take repeated indices.
    distinct = d.given(torch.randperm(size, generator=d.generator)[:count])
    repeated, part = d.new([count], below=size), d.new(d.resized(dim, count))
    spread = f"{distinct}.view({[-1 if i == dim else 1 for i in range(d.t.dim())]})"
    by_range = f"{d.range(d.choice(SIZES))}.long() % {size} - {d.choice([0, size])}"
    return [
        f"{x}.index_select({dim}, {repeated})",
        f"{x}[{':, ' * dim}{by_range}]",
        f"{x}.gather({dim}, {d.new(d.resized(dim, count), below=size)})",
        f"{x}.index_fill({dim}, {repeated}, 1)",
        f"{x}.index_copy({dim}, {distinct}, {part})",
        f"{x}.scatter({dim}, {spread}.expand_as({part}), {d.choice([part, 1])})",
        f"{x}.slice_scatter({part}, {dim}, {size - count})",
        f"{x}.masked_fill({d.other()} > 0, 1)",
    ], [
        f"{x}.index_add({dim}, {repeated}, {part})",
        f"{x}.scatter_add({dim}, {d.new(d.resized(dim, count), below=size)}, {part})",
    ]


def _images(d):
    """`x` with a batch and channels, and how many dimensions follow them."""
    if d.t.dim() > 4 and d.random() > COSTLY_SHARE:
        raise ValueError
    missing = max(0, d.choice([3, 4, 4]) - d.t.dim())
    shape = (1,) * missing + d.t.shape
    return d.x + f"[{'None, ' * missing}]" * bool(missing), shape, len(shape) - 2


def resizing(d):
    x, _, rank = _images(d)
    scales = [d.choice([0.5, 0.7, 1.0, 1.2, 1.5, 2.0, 2.1]) for _ in range(rank)]
    to = d.choice([f"scale_factor={scales}", f"size={d.choices(SIZES[:-1], k=rank)}"])
    smooth = ["linear", "bilinear", "trilinear"][rank - 1]
    if rank == 2 and d.random() < COSTLY_SHARE:
        smooth = "bicubic"
    return [f"F.interpolate({x}, {to}, mode='{mode}')" for mode in ("nearest", "nearest-exact")], [
        f"F.interpolate({x}, {to}, mode='{smooth}', align_corners={d.flag()})"
    ]


def pooling(d):
    x, _, rank = _images(d)
    size = 6 if d.random() < COSTLY_SHARE else d.choice([2, 2, 3])
    window = f"{size}, {d.randint(1, 3)}, {d.randint(0, size // 2)}, ceil_mode={d.flag()}"
    sizes, which = (
        [d.randint(1, 5) for _ in range(rank)],
        f"return_indices=True)[{d.randint(0, 1)}]",
    )
    return [
        f"F.max_pool{rank}d({x}, {window}, dilation={d.choice([1, 1, 2])}, {which}",
        f"F.adaptive_max_pool{rank}d({x}, {sizes}, {which}",
    ], [
        f"F.avg_pool{rank}d({x}, {window}, count_include_pad={d.flag()})",
        f"F.adaptive_avg_pool{rank}d({x}, {sizes})",
    ]


def convolutions(d):
    x, shape, rank = _images(d)
    size, channels = d.randint(1, 3), d.choice([1, 4, 17])
    filters, bias = d.new([channels, shape[1], *[size] * rank]), d.new([channels])
    options = f"{d.choice([bias, None])}, {d.randint(1, 2)}, {d.randint(0, 1)}"
    return [], [
        *[f"F.conv{rank}d({x}, {filters}, {options})"] * 2,
        f"F.conv_transpose{rank}d({x}, {filters}.transpose(0, 1), {options})",
    ]


def products(d):
    x, inner, columns = d.x, d.t.shape[-1], d.choice(SIZES)
    weight, bias = d.new([inner, columns]), d.new([columns])
    return [], [
        f"{x} @ {weight}",
        f"{x} @ {weight} + {bias}",
        f"F.linear({x}, {weight}.t(), {bias})",
        f"({x} @ {weight})[..., :{max(1, columns // 3)}]",
        f"{x} @ {x}.mT",
        f"{x} @ {weight}[:, 0]",
    ]


def softmaxes(d):
    x, dim, key = d.x, d.dim(), d.new(d.t.shape)
    scale = d.choice([0.125, 3.0, -1.0, 1e4, 1e14])
    return [], [
        f"{x}.{d.choice(['softmax', 'log_softmax'])}({dim})",
        f"({x} {d.choice('*/')} {scale}).softmax({dim})",
        f"{x}.masked_fill({d.other()} > 1, -inf).softmax({dim})",
        f"({x} @ {key}.mT * 0.25).softmax({d.choice([-1, -2])}) @ {key}",
        f"F.scaled_dot_product_attention({x}, {key}, {key}, is_causal={d.flag()})",
    ]


def writes(d):
    x, t, dim = d.x, d.t, d.dim()
    if any(n > 1 and not step for n, step in zip(t.shape, t.stride(), strict=True)):
        raise ValueError
    if any(".unfold(" in line.source for line in d.lines):  # Its elements may overlap too.
        raise ValueError
    return [
        f"{x}.add_(1)",
        f"{x}.copy_({d.other()}.clone())",
        f"{x}.copy_({x}.flip({dim}))",
        f"({x}.select({dim}, 0).fill_(1), {x})[1]",
        f"({x}.clone(), {x}.mul_(2))[0]",
    ], []


FAMILIES = (
    *(layouts, layouts, layouts, moves, casts, casts, dtype_views, constants, integers, integers),
    *(pointwise, pointwise, extrema, extrema, sums, indexing, resizing, pooling, convolutions),
    *(products, softmaxes, writes),
)
