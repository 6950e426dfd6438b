"""Which kernel each operator gets on the Lazy key."""

from collections.abc import Callable
from typing import Any

from torch_lazy._torch import dispatch
from torch_lazy._torch.dispatch import Kernel, Op, aten
from torch_lazy.device import native_path
from torch_lazy.graph.builder import rule_for
from torch_lazy.runtime.fallback import run_now
from torch_lazy.trace.ops.operator import operator_for
from torch_lazy.trace.ops.placement import on_lazy_device
from torch_lazy.trace.recorder import recording_kernel

# PyTorch defines these by other ops or by metadata, and that definition is the one we want.
_COMPOSITE = frozenset({
    "_assert_scalar", "_assert_tensor_metadata", "_has_same_storage_numel",
    "_new_zeros_with_same_feature_meta", "_print", "_unsafe_view", "dense_dim", "is_coalesced",
    "is_pinned", "is_same_size", "lift", "sparse_dim", "sym_constrain_range",
    "sym_constrain_range_for_size", "unsafe_split", "unsafe_split_with_sizes",
    "detach_", "resize_as_", "squeeze_", "t_", "transpose_", "unsqueeze_",
    "as_strided_copy", "_reshape_alias_copy", "_resize_output_", "allclose", "polygamma_",
    "split_copy", "split_with_sizes_copy", "unbind_copy",
    # These copy the whole storage, gaps included, and write through a view of the copy.
    "as_strided_scatter", "diagonal_scatter", "select_scatter", "slice_scatter",
    # These allocate on a device of the caller's choice, and then fill.
    "empty_like", "empty_permuted", "full_like", "new_empty", "new_empty_strided", "new_full",
    "new_ones", "new_zeros", "ones_like", "zeros_like",
    # These allocate, and then draw in place.
    "bernoulli", "cauchy", "exponential", "geometric", "log_normal", "normal", "normal_functional",
    "rand", "rand_like", "randint", "randint_like", "randn", "randn_like", "random", "randperm",
    "uniform",
})  # fmt: skip

hand_written: dict[str, Kernel] = {}
"""By overload. This package's modules enter theirs when they are imported."""
generated: set[str] = set()
"""The overloads that `install` gave a recording kernel."""
twins: dict[str, str] = {}
"""The hand-written kernels that have native twins, each with its kind.

One of the kind "recording" may record one op on the operands that it is given, if the call's
signature alone decides so.
"""


def _stays_composite(name: str) -> bool:
    if name in dispatch.names_with_kernel("CPU"):
        return False
    base = name.removeprefix("aten::").partition(".")[0]
    # A foreach op loops over its tensors in C++, so each scalar becomes an input of a plain op,
    # which fuses.
    if base in _COMPOSITE or base.startswith("_foreach_"):
        return True
    arguments = dispatch.schema_named(name).arguments
    alias = arguments[0].alias_info if arguments else None
    return alias is not None and not alias.is_write


def recorder_for(op: Op) -> Kernel:
    """The generated kernel for `op`, for a hand-written kernel to pass the usual cases to."""
    return recording_kernel(op.name(), run_now)


def serves(op: Op) -> Callable[[Kernel], Kernel]:
    """A decorator for a hand-written kernel."""
    return rule_for(hand_written, op.name())


def _run_custom_op(op: Op, *args: Any, **kwargs: Any) -> Any:
    operator = operator_for(op)
    return run_now(operator, on_lazy_device(operator, operator.flatten(args, kwargs)))


_batch_norm = recorder_for(aten.native_batch_norm.default)
_batch_norm_training = recorder_for(aten._native_batch_norm_legit.default)
_batch_norm_stateless = recorder_for(aten._native_batch_norm_legit.no_stats)
_batch_norm_eval = recorder_for(aten._native_batch_norm_legit_no_training.default)


@serves(aten.native_batch_norm.default)
def _declared_batch_norm(
    x: Any, weight: Any, bias: Any, mean: Any, var: Any, training: bool, momentum: float, eps: float
) -> Any:
    """`native_batch_norm` updates its statistics without saying so; its siblings do say."""
    if mean is None and var is None:
        return _batch_norm_stateless(x, weight, bias, training, momentum, eps)
    if mean is None or var is None:
        return _batch_norm(x, weight, bias, mean, var, training, momentum, eps)
    if training:
        return _batch_norm_training(x, weight, bias, mean, var, training, momentum, eps)
    return _batch_norm_eval(x, weight, bias, mean, var, momentum, eps)


twins[aten.native_batch_norm.default.name()] = "recording"


def install() -> None:
    kernels = dict(hand_written)
    # A fallback is not enough: a composite kernel would win over it, and read the data.
    for key in ("CPU", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"):
        for name in dispatch.names_with_kernel(key):
            if name not in kernels and not _stays_composite(name):
                kernels[name] = recording_kernel(name, run_now)
                generated.add(name)
    # PyTorch withholds these definitions from the Lazy key, so they would reach the fallback.
    for name in dispatch.names_with_kernel("CompositeExplicitAutogradNonFunctional"):
        if name not in kernels:
            kernels[name] = dispatch.composite_kernel(dispatch.op_named(name))
    implicit = dispatch.names_with_kernel("CompositeImplicitAutograd")
    kinds = dict.fromkeys(generated, "recording") | twins
    for name, kernel in kernels.items():
        # Such an op has no derivative of its own, so autograd must see the ops that ours calls.
        is_implicit = name in implicit and name not in dispatch.names_with_kernel("CPU")
        for key in ("Lazy", "AutogradLazy") if is_implicit else ("Lazy",):
            dispatch.register_kernel(name, key, kernel)
            if name in kinds:
                native_path.replaces(name, key, kinds[name])
    dispatch.register_fallback("Lazy", _run_custom_op)
