"""The table of rules, and the decorators that fill it.

A rule takes `out`, the type of the node's result (a tuple of types if it has several), and then
every argument in the schema's order, with tensors as JAX arrays. What it returns is cast to the
result's dtype and reshaped or broadcast to its shape, so no rule handles `keepdim`. It is not
called if every result is empty. It raises NotImplementedError for a case that it leaves to PyTorch.

A name is "add" for every overload, "max.dim" for one, or "prims::add" outside ATen.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
from jax import Array

from torch_lazy.backends.xla.dtypes import cast, is_complex, operand, wide

Type: TypeAlias = Any
Ints: TypeAlias = tuple[int, ...]
Rule: TypeAlias = Callable[..., Any]
_F = TypeVar("_F", bound=Rule)

RULES: dict[str, Rule] = {}


class Checked(NamedTuple):
    """A rule's results, for an op that eager fails unless all of `holds` is true."""

    results: Any
    holds: Array


def rule_named(name: str) -> Rule | None:
    """The rule for an overload such as "aten::add.Tensor" or "aten::max"."""
    packet, _, overload = name.removeprefix("aten::").partition(".")
    return RULES.get(f"{packet}.{overload or 'default'}") or RULES.get(packet)


def _decorator(names: tuple[str, ...], adapt: Callable[[Rule], Rule]) -> Callable[[_F], _F]:
    def register(function: _F) -> _F:
        RULES.update(dict.fromkeys(names, adapt(function)))
        return function

    return register


def lowers(*names: str) -> Callable[[_F], _F]:
    """Enter a rule that takes its arguments as they are."""
    return _decorator(names, lambda rule: rule)


def computes(*names: str) -> Callable[[_F], _F]:
    """Enter a rule that takes 16-bit floats as float32."""

    def widened(x: Any) -> Any:
        return cast(x, wide(x.dtype)) if isinstance(x, Array) else x

    return _decorator(names, lambda rule: lambda out, *args: rule(out, *map(widened, args)))


def pointwise(*names: str) -> Callable[[_F], _F]:
    """Enter a rule that takes no `out`, and all arrays and numbers in the arithmetic's dtype.

    It is for real numbers: XLA's complex functions have other branch cuts and limits than eager's.
    """

    def promoted(out: Type, x: Any) -> Any:
        require(not is_complex(out), "real numbers")
        return operand(x, out.dtype) if isinstance(x, (Array, int, float, complex)) else x

    return _decorator(
        names, lambda rule: lambda out, *args: rule(*(promoted(out, x) for x in args))
    )


def require(condition: Any, what: str) -> None:
    """Leave the node to PyTorch unless `condition` holds."""
    if not condition:
        raise NotImplementedError(f"the XLA rule needs {what}")


def pull_back(linear: Callable[[Array], Array], like: Type, grad: Array) -> Array:
    """The gradient of a linear function of one array shaped `like`."""
    example = jax.ShapeDtypeStruct(like.shape, grad.dtype)
    return jax.linear_transpose(linear, example)(grad)[0]
