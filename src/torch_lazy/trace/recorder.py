"""Kernels that record an op on the tape. `native/recorder.h` is a cache in front of them.

A kernel's source is generated from the op's schema on its first call, because a loop over
`*args` would cost a microsecond more and could not tell a default from the same value passed.
For `add.Tensor(self, other, *, alpha=1)` it is:

    def kernel(a0, a1, *, a2):
        ...  # `_DESCRIBE`, for a0 and for a1
        key = (default_dtype(), flags.current, t0, s0, r0, o0, t1, s1, r1, o1, a2.__class__)
        return record(key, (a0, a1, a2), (b0, b1, None), (n0, n1, a2))
"""

import builtins
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

import torch

from torch_lazy import native
from torch_lazy._torch import flags
from torch_lazy._torch.dispatch import Kernel, op_named
from torch_lazy._torch.modes import bare_kernels, no_overrides
from torch_lazy.trace.device_state import states
from torch_lazy.trace.ops import shape_cache, shape_inference
from torch_lazy.trace.ops.operator import Kind, Operator, operator_for
from torch_lazy.trace.ops.overlap import writes_overlap
from torch_lazy.trace.ops.placement import device_of, on_lazy_device
from torch_lazy.trace.ops.signature import Signature
from torch_lazy.trace.storage.buffer import Buffer
from torch_lazy.trace.storage.layout import Layout
from torch_lazy.trace.storage.pool import Shell, take
from torch_lazy.trace.tape import lock

RunNow: TypeAlias = Callable[[Operator, Sequence[Any]], Any]

SIGNATURES_PER_OP = 4096

_NOT_TENSORS = frozenset({bool, int, float, complex, type(None)})
_FOREIGN = ("foreign", None, None)
_in_inference_mode = torch.is_inference_mode_enabled

# `_describe` spelled out for operand #, which saves a call and two tuples.
_DESCRIBE = """if a#.__class__ in not_tensors:
        t# = a#.__class__; n# = a#; b# = s# = r# = o# = None
    else:
        try:
            b# = a#.untyped_storage().lazy_buffer
        except (AttributeError, NotImplementedError):
            t# = "foreign"; n# = b# = s# = r# = o# = None
        else:
            t# = a#.dtype; s# = a#.shape; r# = a#.stride(); o# = b#.ordinal
            n# = a#.storage_offset()"""


class Recorder:
    """Records calls of one op. A call that it cannot record goes to `run_now`."""

    def __init__(self, operator: Operator, run_now: RunNow) -> None:
        self.operator = operator
        self.run_now = run_now
        self.signatures: dict[Any, Signature] = {}
        self.in_use: WeakValueDictionary[Any, Signature] = WeakValueDictionary()
        """Also those dropped from `signatures` that a graph's key holds, so that it still hits."""
        self.kernel: Kernel
        recorders.append(self)

    def record(
        self, key: Any, arguments: Sequence[Any], buffers: Sequence[Any], numbers: Sequence[Any]
    ) -> Any:
        signature = self.signatures.get(key)
        if signature is None:
            return self._record_new(key, arguments, buffers, numbers)
        tape = states[signature.ordinal].tape
        if signature.result is None:
            if signature.only_updates_first and buffers.count(buffers[0]) == 1:
                tape.append(signature, buffers, numbers, ())
                return arguments[0]
            return self._record_general(signature, arguments, buffers, numbers)
        mode = _in_inference_mode()
        if free_list := signature.free_lists[mode]:
            shell = free_list.pop()
        else:
            shell = take(signature.ordinal, signature.result)
            signature.free_lists[mode] = shell.free_list
        tensor = shell.tensor.data
        tape.append(signature, buffers, numbers, (shell,))
        return tensor

    def _record_new(
        self, key: Any, arguments: Sequence[Any], buffers: Sequence[Any], numbers: Sequence[Any]
    ) -> Any:
        uploaded = on_lazy_device(self.operator, arguments)
        if uploaded is not arguments:
            return self._call_again(uploaded)
        if self._new_signature(key, arguments, numbers) is None:
            return self.run_now(self.operator, arguments)
        return self.record(key, arguments, buffers, numbers)

    def _new_signature(
        self, key: Any, arguments: Sequence[Any], numbers: Sequence[Any]
    ) -> Signature | None:
        """Of a call whose tensors are all on one lazy device. None if it cannot be recorded."""
        operator = self.operator
        device = device_of(operator, arguments)
        recordable = operator.recordable or operator.has_shape_function
        if not recordable or not _forced_out.isdisjoint((operator.name, operator.family)):
            return None
        signature = shape_inference.infer(operator, arguments, numbers)
        if signature is None:
            return None
        signature.ordinal = device.index
        with lock:
            if len(self.signatures) >= SIGNATURES_PER_OP:
                del self.signatures[next(iter(self.signatures))]
            signature = self.signatures[key] = self.in_use.setdefault(key, signature)
        return signature

    def _record_general(
        self,
        signature: Signature,
        arguments: Sequence[Any],
        buffers: Sequence[Any],
        numbers: Sequence[Any],
    ) -> Any:
        """Record an op that writes to its arguments, has several results or limits its scalars."""
        unusual = signature.limits is not None and not signature.within_limits(numbers)
        if unusual and shape_inference.infer(self.operator, arguments, numbers) is None:
            return self.run_now(self.operator, arguments)
        for i in signature.written:
            if buffers.count(buffers[i]) > 1 and writes_overlap(signature, buffers, numbers):
                return self.run_now(self.operator, arguments)
        if signature.resized:
            for position, layout in signature.resized.items():
                with bare_kernels(), no_overrides():
                    out = arguments[position].resize_(layout.extent)
                    out.as_strided_(layout.shape, layout.stride)
            return self._call_again(arguments)
        results: list[Shell] = []
        returned = _build(signature.returns, arguments, signature.ordinal, results)
        states[signature.ordinal].tape.append(signature, buffers, numbers, results)
        return returned

    def _call_again(self, arguments: Sequence[Any]) -> Any:
        args, kwargs = self.operator.split(arguments)
        return self.kernel(*args, **kwargs)


recorders: list[Recorder] = []
_forced_out: set[str] = set()
generation = 0
"""Changes whenever the same calls might be recorded differently."""


def forget_signatures() -> None:
    """Empty the record cache, so that each call's shapes are inferred again."""
    global generation
    with lock:
        generation += 1
        release_signatures()
        shape_cache.forget()


def release_signatures() -> None:
    """Keep only those that a graph or a tape holds."""
    for each in recorders:
        each.signatures.clear()
    if native.library is not None:
        native.library.forget_calls()


def force_fallback(names: set[str]) -> None:
    """From now on, run the ops with these names at once, and record the others."""
    if names != _forced_out:
        _forced_out.clear()
        _forced_out.update(names)
        forget_signatures()


def _build(returns: Any, arguments: Sequence[Any], ordinal: int, results: list[Shell]) -> Any:
    if isinstance(returns, int):
        return arguments[returns]
    if isinstance(returns, Layout):
        results.append(take(ordinal, returns))
        return results[-1].tensor.data
    return returns and tuple(_build(each, arguments, ordinal, results) for each in returns)


def _describe(value: Any) -> tuple[Any, Buffer | None, Any]:
    """An operand's part of the signature's key, its buffer, and its number."""
    if value.__class__ in _NOT_TENSORS:
        return value.__class__, None, value
    try:
        buffer = value.untyped_storage().lazy_buffer
    except (AttributeError, NotImplementedError):
        return _FOREIGN
    return (
        (value.dtype, value.shape, value.stride(), buffer.ordinal),
        buffer,
        value.storage_offset(),
    )


def _describe_with_bits(value: Any) -> tuple[Any, Buffer | None, Any]:
    key, buffer, number = _describe(value)
    return (key if buffer is None else (key, value.is_conj(), value.is_neg())), buffer, number


def _source(operator: Operator) -> str:
    """Built from positions alone: no text of the schema's goes into it."""
    header, body, keys, buffers, numbers = [], [], ["default_dtype(), flags.current"], [], []
    for i, parameter in enumerate(operator.parameters):
        if parameter.keyword_only and "*" not in header:
            header.append("*")
        header.append(f"a{i}")
        match parameter.kind:
            case Kind.TENSOR:
                body.append(_DESCRIBE.replace("#", str(i)))
                keys.append(f"t{i}, s{i}, r{i}, o{i}")
                if operator.sees_lazy_bits:
                    keys.append(f"b{i} and a{i}.is_conj(), b{i} and a{i}.is_neg()")
                buffers.append(f"b{i}")
                numbers.append(f"n{i}")
            case Kind.TENSOR_LIST:
                body.append(f"k{i}, b{i}, n{i} = zip(*map(describe, a{i})) if a{i} else ((),) * 3")
                keys.append(f"k{i}")
                buffers.append(f"*b{i}")
                numbers.append(f"*n{i}")
            case Kind.SCALAR:
                keys.append(f"a{i}.__class__")
                buffers.append("None")
                numbers.append(f"a{i}")
            case Kind.KEYED_SCALAR:
                keys.append(f"repr(a{i})")  # 1, 1.0 and True are equal, as are 0.0 and -0.0.
            case Kind.LIST:
                keys.append(f"None if a{i} is None else tuple(a{i})")
            case Kind.CONSTANT:
                keys.append(f"a{i}")
    arguments = [name for name in header if name != "*"]
    tuples = (
        f"({''.join(f'{x}, ' for x in each)})" for each in (keys, arguments, buffers, numbers)
    )
    body.append(f"return record({', '.join(tuples)})")
    return "\n    ".join([f"def kernel({', '.join(header)}):", *body])


def recording_kernel(name: str, run_now: RunNow) -> Kernel:
    """A kernel for the overload of that name, which costs next to nothing until it is called."""
    namespace: dict[str, Any] = {"name": name, "run_now": run_now, "generate": _generate}
    namespace["__builtins__"] = builtins
    namespace["kernel"] = kernel = types.FunctionType(_first_call.__code__, namespace, name)
    return kernel


def _first_call(*args: Any, **kwargs: Any) -> Any:
    namespace = globals()  # The kernel's own: see `recording_kernel`.
    return namespace["generate"](namespace)(*args, **kwargs)


def _generate(namespace: dict[str, Any]) -> Kernel:
    """Give the registered function its real body, so that no wrapper stays in between."""
    kernel: Any = namespace["kernel"]
    with lock:
        if kernel.__code__ is not _first_call.__code__:
            return kernel
        operator = operator_for(op_named(namespace["name"]))
        recorder = Recorder(operator, namespace["run_now"])
        recorder.kernel = kernel
        namespace["record"] = recorder.record
        namespace["describe"] = _describe_with_bits if operator.sees_lazy_bits else _describe
        namespace["not_tensors"] = _NOT_TENSORS
        namespace["default_dtype"] = torch.get_default_dtype
        namespace["flags"] = flags
        module = compile(_source(operator), __file__, "exec")
        code = next(each for each in module.co_consts if isinstance(each, types.CodeType))
        parameters = operator.parameters
        names = [
            sys.intern(each.name) if each.keyword_only else f"a{i}"
            for i, each in enumerate(parameters)
        ]
        kernel.__defaults__ = tuple(each.default for each in parameters if not each.keyword_only)
        kernel.__kwdefaults__ = {
            each.name: each.default for each in parameters if each.keyword_only
        }
        kernel.__code__ = code.replace(co_varnames=(*names, *code.co_varnames[len(names) :]))
    return kernel
