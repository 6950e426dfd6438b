"""Cases from PyTorch's OpInfo, ModuleInfo and OptimizerInfo databases."""

import copy
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from torch_lazy._torch.suites import module_db, noncontiguous_like, op_db, optim_db
from torch_lazy.memory import hardware
from torch_lazy.testing.case import CPU, Case, fixed_like, gradients, map_leaves, place, tensors_in
from torch_lazy.testing.selection import Candidate, Selection

_ALLOCATORS = frozenset(
    {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}
)
# The last two grow a tensor, and leave the new part uninitialised.
_UNINITIALISED = _ALLOCATORS | {"resize_", "resize_as_"}
# PyTorch wants these operators' positional arguments on the CPU, whatever the input's device.
_HOST_ARGUMENTS = frozenset({"tensor_split"})
# Their samples address the storage, which a non-contiguous copy lays out differently.
_ADDRESS_STORAGE = ("as_strided", "resize_")
_OPTIMIZER_STEPS = 3

Group: TypeAlias = list[Candidate]
"""The cases of one dtype and form."""


@dataclass(frozen=True, slots=True)
class Subject:
    """An operator, a module or an optimizer."""

    suite: str
    name: str
    info: Any
    groups: Callable[[Any, torch.dtype, bool], Iterator[Group]]
    """From the info, a dtype, and whether each sample is wanted only once."""
    errors: Callable[[Any], Iterator[Case]]
    dtypes: frozenset[torch.dtype]

    def cases(self, selection: Selection) -> list[Case]:
        groups: list[Group] = []
        for dtype in selection.dtypes_among(self.dtypes):
            torch.default_generator.manual_seed(selection.seed)
            groups += self.groups(self.info, dtype, selection.once)
        if selection.once:
            return selection.choose(self.name, groups)
        torch.default_generator.manual_seed(selection.seed)
        # On a GPU, eager itself would meet some of them with an assert that ends the worker.
        errors = [] if hardware.on_gpu else list(map(Candidate.of, self.errors(self.info)))
        return selection.choose(self.name, groups) + selection.choose(self.name, [errors])


def subjects() -> list[Subject]:
    """All that PyTorch can run on the CPU, and so that have an oracle."""
    optimized = frozenset({torch.float32, torch.float64, torch.bfloat16, torch.complex64})
    found = [
        *(
            Subject("ops", x.full_name, x, _op_groups, _op_errors, x.supported_dtypes("cpu"))
            for x in op_db
        ),
        *(
            Subject("modules", x.name, x, _module_groups, _module_errors, x.dtypes)
            for x in module_db
        ),
        *(
            Subject("optimizers", f"optim.{x.name}", x, _optim_groups, _optim_errors, optimized)
            for x in optim_db
        ),
    ]
    return [each for each in found if each.dtypes]


def _label(dtype: torch.dtype, form: str, index: int) -> str:
    return f"{str(dtype).removeprefix('torch.')} {form} #{index}"


def _strided(tree: Any) -> Any:
    def spread(leaf: Any) -> Any:
        is_dense = isinstance(leaf, torch.Tensor) and leaf.layout is torch.strided
        return noncontiguous_like(leaf) if is_dense else leaf

    return map_leaves(spread, tree)


def _op_groups(op: Any, dtype: torch.dtype, once: bool) -> Iterator[Group]:
    has_values = op.name not in _UNINITIALISED

    def group(form: str, program: Any, samples: list[Any], prepare: Any = dict) -> Group:
        def make(index: int, sample: Any) -> Case | None:
            inputs = prepare(_op_inputs(op, sample))
            if form.endswith("out=") and not _add_out(op, sample, inputs, form == "empty out="):
                return None
            run = functools.partial(program, op, sample)
            return Case(_label(dtype, form, index), dtype, inputs, run, has_values)

        return [Candidate(x.input, functools.partial(make, i, x)) for i, x in enumerate(samples)]

    has_gradient = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    # The methods round these functions inspect the stack, which costs more than the samples do.
    samples = list(op.sample_inputs_func(op, "cpu", dtype, False))
    if not (once and has_gradient):
        yield group("plain", _plain, samples)
    if has_gradient:
        differentiable = op.sample_inputs_func(op, "cpu", dtype, True)
        yield group("gradient", _with_gradients, list(differentiable))
    if once:
        return
    if not op.name.startswith(_ADDRESS_STORAGE):
        yield group("non-contiguous", _plain, samples, _strided)
    if op.inplace_variant is not None:
        yield group("in-place", _in_place, [x for x in samples if not x.broadcasts_input])
    if op.supports_out:
        yield group("out=", _plain, samples)
        yield group("empty out=", _plain, samples)


def _op_errors(op: Any) -> Iterator[Case]:
    for i, each in enumerate(op.error_inputs_func(op, "cpu") if op.error_inputs_func else ()):
        sample = each.sample_input
        program = functools.partial(_plain, op, sample)
        yield Case(f"error #{i}", None, _op_inputs(op, sample), program, error=each.error_regex)


def _op_inputs(op: Any, sample: Any) -> Any:
    args = () if op.name in _HOST_ARGUMENTS else tuple(sample.args)
    return {"self": sample.input, "args": args, "kwargs": dict(sample.kwargs)}


def _call(function: Any, op: Any, sample: Any, inputs: Any) -> Any:
    args = sample.args if op.name in _HOST_ARGUMENTS else inputs["args"]
    return function(inputs["self"], *args, **inputs["kwargs"])


def _plain(op: Any, sample: Any, inputs: Any, device: torch.device) -> Any:
    if op.is_factory_function or not isinstance(inputs["self"], (torch.Tensor, list, tuple)):
        with device:
            return _call(op.op, op, sample, inputs)
    return _call(op.op, op, sample, inputs)


def _with_gradients(op: Any, sample: Any, inputs: Any, device: torch.device) -> Any:
    output = _plain(op, sample, inputs, device)
    return {"output": output, "grad": gradients(sample.output_process_fn_grad(output), inputs)}


def _in_place(op: Any, sample: Any, inputs: Any, device: torch.device) -> Any:
    return _call(op.inplace_variant, op, sample, inputs)


def _add_out(op: Any, sample: Any, inputs: Any, empty: bool) -> bool:
    """Give the call its `out=` tensors: empty, or with gaps. False if eager is no oracle for it."""

    def make(example: torch.Tensor) -> torch.Tensor:
        if empty:
            return example.new_empty(0)
        return example.new_full((*example.shape, 2), 3)[..., 1]

    def run() -> Any:
        placed = place(inputs, CPU)
        torch.default_generator.manual_seed(0)
        returned = _plain(op, sample, placed, CPU)
        return placed["kwargs"].get("out", returned)

    try:
        examples = tensors_in(plain := run())
        outs = tuple(map(make, examples))
    except Exception:
        return False
    inputs["kwargs"]["out"] = outs[0] if isinstance(plain, torch.Tensor) else outs
    if empty or op.name in _ALLOCATORS:
        return True
    try:
        written = tensors_in(run())
    except Exception:
        return True  # Then the lazy device must refuse it too.
    # A few CPU kernels, such as GELU's, ignore the gaps and so contradict their own plain form.
    return all(
        a.shape == b.shape and a.allclose(b, rtol=0.1, atol=0.1, equal_nan=True)
        for a, b in zip(written, examples, strict=True)
    )


def _module_groups(info: Any, dtype: torch.dtype, once: bool) -> Iterator[Group]:
    forms = ["eval", "training", "non-contiguous"]
    if once:
        forms = ["eval", "training"] if info.train_and_eval_differ else ["training"]
    for form in forms:
        training = form != "eval"
        samples = info.module_inputs_func(
            info, device="cpu", dtype=dtype, requires_grad=training, training=training
        )
        cases = [
            Case(
                _label(dtype, form, i),
                dtype,
                (_strided if form == "non-contiguous" else dict)(_forward_inputs(sample, dtype)),
                functools.partial(_run_module, info, sample, dtype, training),
            )
            for i, sample in enumerate(samples)
            if sample.forward_input is not None
        ]
        yield list(map(Candidate.of, cases))


def _module_errors(info: Any) -> Iterator[Case]:
    if info.module_error_inputs_func is None:
        return
    errors = info.module_error_inputs_func(
        info, device="cpu", dtype=torch.float32, requires_grad=False, training=True
    )
    for i, each in enumerate(errors):
        sample = each.module_error_input
        if sample.forward_input is not None:
            program = functools.partial(_run_module, info, sample, None, True)
            yield Case(
                f"error #{i}", None, _forward_inputs(sample), program, error=each.error_regex
            )


def _forward_inputs(sample: Any, dtype: torch.dtype | None = None) -> Any:
    """The dtype is among them so that the float64 run, which widens the inputs, widens it too."""
    call = sample.forward_input
    return {"args": tuple(call.args), "kwargs": dict(call.kwargs), "dtype": dtype}


def _run_module(
    info: Any, sample: Any, dtype: Any, training: bool, inputs: Any, device: torch.device
) -> Any:
    made = sample.constructor_input
    args, kwargs = copy.deepcopy((made.args, made.kwargs))
    module = info.module_cls(*args, **kwargs).to(dtype=dtype)
    module.to(dtype=inputs["dtype"]).to(device).train(training)
    with torch.set_grad_enabled(training):
        output = module(*inputs["args"], **inputs["kwargs"])
    return {
        "output": output,
        "grad": gradients(output, (inputs, list(module.parameters()))),
        "buffers": dict(module.named_buffers()),
    }


def _optim_groups(info: Any, dtype: torch.dtype, once: bool) -> Iterator[Group]:
    if dtype.is_complex and not info.supports_complex:
        return
    forms: dict[str, dict[str, bool]] = {"default": {}}
    if "foreach" in info.supported_impls:
        forms = {"foreach": {"foreach": True}, "loop": {"foreach": False}}
    if "cpu" in info.supports_fused_on and not dtype.is_complex:
        forms["fused"] = {"fused": True}
    parameters = [torch.randn(shape, dtype=dtype).requires_grad_() for shape in ((4, 3), (2, 5))]
    for form, flags in list(forms.items())[: 1 if once else None]:
        cases = [
            Case(
                _label(dtype, form, i),
                dtype,
                parameters,
                functools.partial(_optimize, info, sample.kwargs | flags),
                on_device=False,  # Step counts stay on the CPU.
            )
            for i, sample in enumerate(info.optim_inputs_func(device="cpu", dtype=dtype))
        ]
        yield list(map(Candidate.of, cases))


def _optim_errors(info: Any) -> Iterator[Case]:
    errors = info.optim_error_inputs_func
    for i, each in enumerate(errors(device="cpu", dtype=torch.float32) if errors else ()):
        sample = each.optimizer_error_input
        program = functools.partial(_optimize, info, sample.kwargs)
        yield Case(f"error #{i}", None, sample.params, program, error=each.error_regex)


def _optimize(info: Any, options: dict[str, Any], parameters: Any, device: torch.device) -> Any:
    optimizer = info.optim_cls(parameters, **copy.deepcopy(options))

    def closure() -> torch.Tensor:
        optimizer.zero_grad()
        loss = sum((each - fixed_like(each)).abs().square().sum() for each in parameters)
        assert isinstance(loss, torch.Tensor)
        loss.backward()
        for each in parameters if info.only_supports_sparse_grads else ():
            each.grad = each.grad.to_sparse()
        return loss

    for _ in range(_OPTIMIZER_STEPS):
        optimizer.step(closure)
    return optimizer.state_dict()["state"]
