"""A pytest plug-in that gives PyTorch two "cuda" devices on a machine that has none.

Their tensors are plain ones on the CUDA dispatch key, and their kernels are the CPU's. Like real
ones they refuse to mix with other devices, draw from a generator of their own, and remember a bad
index. So they show where data is and which op is called, but nothing about CUDA's own kernels.
Autograd works on the lazy device, but not on these: its engine asks the driver for them.
"""

import contextlib
import ctypes
import functools
import re
import types
import warnings
from pathlib import Path

import simulated_kernels
import torch
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
_C = torch._C
_library = torch.library.Library("aten", "IMPL")

state = types.SimpleNamespace(current=None, asserts=[], waits=0, capture=None, replays=0, calls=[])
state.blocking_copies = 0
state.free_bytes = TOTAL_BYTES = 80 << 30
generator = simulated_kernels.generator

_MIXES_DEVICES = re.compile(r"aten::(copy_?|_to_copy|_?(unsafe_)?index(_put.*)?|_ctc_loss.*)(\.|$)")
_METADATA = re.compile(r"aten::(set_|is_set_to|_unsafe_view|unsafe_split|is_pinned|resize_as_)")


def _names(key):
    names = _C._dispatch_get_registrations_for_dispatch_key(key)
    return {name for name in names if name.startswith("aten::")}


def _op(name):
    packet, _, overload = name.removeprefix("aten::").partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def _cpu_kernel(op):
    return functools.partial(op._handle.redispatch_boxed, _C.DispatchKeySet(_C.DispatchKey.CPU))


_set = _cpu_kernel(aten.set_.source_Storage_storage_offset)


class _Seed(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *call, **keywords):
        return NotImplemented


def _point(tensor, host):
    memory = host.untyped_storage()
    storage = tensor.untyped_storage()
    if getattr(storage, "host", None) is not memory or storage.nbytes() != memory.nbytes():
        address, nbytes = memory.data_ptr(), memory.nbytes()
        storage = _C._construct_storage_from_data_pointer(address, tensor.device, nbytes)
        storage.host = memory
    _set(tensor, storage, host.storage_offset(), host.shape, host.stride())
    return tensor


def _on_gpu(host, device):
    seed = torch.Tensor._make_wrapper_subclass(_Seed, (0,), dtype=host.dtype, device=device)
    return _point(_cpu_kernel(aten.view.default)(seed, (0,)).data, host)


def _on_host(x):
    if isinstance(x, torch.device) and x.type == "cuda":
        return torch.device("cpu")
    if not isinstance(x, torch.Tensor) or not x.is_cuda:
        return x
    host = torch.empty(0, dtype=x.dtype, device="cpu")
    host.set_(x.untyped_storage().host, x.storage_offset(), x.shape, x.stride())
    _C._set_conj(host, x.is_conj())
    _C._set_neg(host, x.is_neg())
    return host


@contextlib.contextmanager
def _own_generator():
    cpu_state = torch.get_rng_state()
    torch.default_generator.manual_seed(hash(generator.take(4)) % 2**63)
    try:
        yield
    finally:
        torch.set_rng_state(cpu_state)


def _is_blocking_copy(name, args, kwargs):
    """Whether it moves data to or from the host, and would wait for all that is queued."""
    if name == "aten::copy_":
        source, target, non_blocking = args[1], args[0].device, any(args[2:])
    elif name == "aten::_to_copy":
        source, target = args[0], kwargs.get("device") or args[0].device
        non_blocking = kwargs.get("non_blocking", False)
    else:
        return name == "aten::_local_scalar_dense"
    return source.device.type != target.type and not non_blocking


def _run(name, function, *args, **kwargs):
    op = _op(name)
    draws = torch.Tag.nondeterministic_seeded in op.tags and function is None
    if function is not None:
        state.calls.append(name.removeprefix("aten::"))
    function = function or op
    given = tree_leaves((args, kwargs))
    tensors = [x for x in given if isinstance(x, torch.Tensor)]
    places = {x.device for x in tensors if x.is_cuda or x.dim()}
    simulated_kernels.check_places(name, args, state.capture is not None)
    if len(places) > 1 and not _MIXES_DEVICES.match(name):
        raise RuntimeError(f"Expected all tensors to be on the same device: {name} got {places}")
    device = kwargs.get("device") or next(x.device for x in tensors if x.is_cuda)
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", state.current or 0)
    state.blocking_copies += _is_blocking_copy(name, args, kwargs)
    host_args, host_kwargs = tree_map(_on_host, (args, kwargs))
    pairs = list(zip(given, tree_leaves((host_args, host_kwargs)), strict=True))
    call = functools.partial(function, *host_args, **host_kwargs)
    try:
        with _own_generator() if draws else contextlib.nullcontext():
            returned = call() if state.capture is None else state.capture.add(op, call, pairs)
    except (IndexError, RuntimeError) as error:
        if re.search("ind(ex|ices).* out of|Target .* out of", str(error)):
            state.asserts.append(name)
        raise
    for tensor, host in pairs if op._schema.is_mutable else ():
        if isinstance(tensor, torch.Tensor) and tensor is not host:
            _point(tensor, host)

    def result(x):
        if not isinstance(x, torch.Tensor):
            return x
        for tensor, host in pairs:
            if x is host:
                return tensor
        return _on_gpu(x, device) if device.type == "cuda" else x

    results = tree_map(result, returned)
    if function is simulated_kernels.efficient_attention:  # Its seeds are on the CPU.
        return *results[:2], *returned[2:]
    return results


def launch(kernel, args):
    """For a kernel that is no op, such as Triton's."""
    call = functools.partial(kernel, *map(_on_host, args))
    if state.capture is None:
        call()
    else:
        state.capture.calls.append((call, None))


class _Graph:
    """Like a CUDA graph, it runs nothing while it captures, and replays on the same memory."""

    def __init__(self):
        self.calls = []
        self.seed = None

    def add(self, op, call, pairs):
        if op is aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        before = [(x, x.untyped_storage().clone()) for _, x in pairs if isinstance(x, torch.Tensor)]
        returned = call()
        for tensor, contents in before:
            tensor.untyped_storage().copy_(contents)
        self.calls.append((functools.partial(self._drawing, generator.state, call), returned))
        return returned

    def _drawing(self, own, call):
        users, generator.state = generator.state, own
        try:
            return call()
        finally:
            generator.state = users

    def register_generator_state(self, own):
        assert state.capture is None

    def replay(self):
        state.replays += 1
        self.seed.fill_(0)
        with torch.inference_mode():  # Kernels care nothing for the kinds of tensors.
            for call, returned in self.calls:
                for old, new in zip(tree_leaves(returned), tree_leaves(call()), strict=True):
                    if isinstance(old, torch.Tensor) and old is not new:
                        old.copy_(new)

    def pool(self):
        return (0, 1)


@contextlib.contextmanager
def _capture(graph, **options):
    state.capture, graph.seed = graph, torch.zeros(1)
    try:
        yield
    finally:
        state.capture = None


def _register_kernels():
    cpu = _names("CPU")
    composite = _names("CompositeExplicitAutograd") | _names(
        "CompositeExplicitAutogradNonFunctional"
    )
    own = simulated_kernels.KERNELS
    real = _names("CUDA") if torch.backends.cuda.is_built() else set()
    for name in (cpu | composite | own.keys()) - (_names("CUDA") - real):
        schema = _C._get_schema(*name.partition(".")[::2])
        alias = schema.arguments[0].alias_info if schema.arguments else None
        is_view = alias is not None and not alias.is_write
        moves_window = re.match(r"aten::(as_strided|detach|squeeze|t|transpose|unsqueeze)_\b", name)
        if not (is_view or moves_window or _METADATA.match(name)):
            kernel = functools.partial(_run, name, own.get(name))
        elif name in cpu:
            kernel = _cpu_kernel(_op(name))
        else:
            continue
        _library.m.impl(name, _C.DispatchKey.CUDA, kernel, False)


def _borrow_device_guard():
    """C++ enters a tensor's device round many calls. The CPU's guard does nothing, as ours must."""
    c10 = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
    guards = (ctypes.c_void_p * 2).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
    guards[1] = guards[0]


def _pinned(tensor):
    copy = tensor.clone()
    copy.untyped_storage().is_locked = True
    return copy


def _wait(device=None):
    state.waits += 1


class _Event:
    def __init__(self, external=False):
        self.external = external

    def record(self, stream=None):
        assert self.external or state.capture is None, "a replay would not record it"

    def synchronize(self):
        pass


assert not torch.cuda.device_count(), "this would replace a real GPU's kernels"
_borrow_device_guard()
with warnings.catch_warnings(action="ignore"):  # A CUDA build has kernels for these.
    _register_kernels()
vars(torch.cuda).update(
    _lazy_init=lambda: None,
    device_count=lambda: 2,
    is_initialized=lambda: state.current is not None,
    current_device=lambda: state.current or 0,
    set_device=lambda index: setattr(state, "current", index),
    synchronize=_wait,
    manual_seed_all=generator.manual_seed,
    get_rng_state=lambda device=None: generator.get_state(),
    set_rng_state=lambda new, device=None: generator.set_state(new),
    get_device_capability=lambda device=None: (9, 0),
    get_device_name=lambda device=None: "simulated",
    mem_get_info=lambda device: (state.free_bytes, TOTAL_BYTES),
    memory_reserved=lambda device=None: 0,
    max_memory_reserved=lambda device=None: 0,
    reset_peak_memory_stats=lambda device=None: None,
    empty_cache=lambda: None,
    get_per_process_memory_fraction=lambda device: 1.0,
    memory_stats_as_nested_dict=lambda device: {
        name: {"all": {"current": 0}} for name in ("reserved_bytes", "allocated_bytes")
    },
    current_stream=lambda device=None: types.SimpleNamespace(query=lambda: False),
    is_current_stream_capturing=lambda: state.capture is not None,
    default_generators=(generator, generator),
    Event=_Event,
    stream=lambda stream: contextlib.nullcontext(),
    _exchange_device=lambda index: -1,
    _maybe_exchange_device=lambda index: -1,
    CUDAGraph=_Graph,
    graph=_capture,
)
torch._fused_sdp_choice = simulated_kernels.choose_attention
torch._C._select_batch_norm_backend = simulated_kernels.choose_batch_norm
torch._C._get_cudnn_batch_norm_reserve_space_size = lambda x, is_training: 0
torch.backends.cudnn.m.is_available = lambda: True
torch._C._cudnn = types.SimpleNamespace(getCompileVersion=lambda: (9, 19, 0))
torch.Tensor.pin_memory = _pinned
torch.Tensor.is_pinned = lambda tensor: hasattr(tensor.untyped_storage(), "is_locked")
