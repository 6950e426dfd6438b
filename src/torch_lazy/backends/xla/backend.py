"""The backend contract, on JAX's devices and arrays."""

import functools
import importlib.metadata
import os
import pickle
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import torch
from jax.experimental import serialize_executable
from torch.utils.dlpack import from_dlpack

from torch_lazy import metrics
from torch_lazy._torch.decompositions import functional_decompositions
from torch_lazy._torch.dispatch import Op, overloads_of, schema_of
from torch_lazy.backends.base import Backend, Executable, vector_of
from torch_lazy.backends.topology import default_device
from torch_lazy.backends.xla import meshes
from torch_lazy.backends.xla.dtypes import TO_JAX, TO_TORCH, to_numpy
from torch_lazy.backends.xla.executable import XlaExecutable, to_stablehlo
from torch_lazy.backends.xla.lower import can_lower, exact_numerics
from torch_lazy.backends.xla.rules.table import RULES, rule_named
from torch_lazy.graph import Device, Graph, Node
from torch_lazy.graph.sharding import Sharding
from torch_lazy.memory import hardware

_COMPILER_OPTIONS: dict[str, str | bool] = {
    # Round to bfloat16 and float16 wherever eager does.
    "xla_allow_excess_precision": False,
    # Otherwise XLA copies an optimizer's state before each update in place.
    "xla_cpu_copy_insertion_use_region_analysis": True,
}
_NOT_DECOMPOSED = ("aten::ldexp", "aten::soft_margin_loss", "aten::soft_margin_loss_backward")
"""Their decompositions overflow where eager's kernels do not, or the other way round."""


class XlaBackend(Backend):
    """Its data is a JAX array, a NumPy vector of scalars, or a tensor whose dtype XLA lacks."""

    accepts_donations = True
    accepts_regions = True

    @functools.cached_property
    def _devices(self) -> dict[Device, Any]:
        """Asking starts JAX's threads, after which it cannot be configured or forked."""
        found: dict[Device, Any] = {}
        for each in dict.fromkeys([*jax.local_devices(), *_host_devices()]):
            kind = "cuda" if each.platform == "gpu" else each.platform
            found[Device(kind, sum(known.type == kind for known in found))] = each
        return found

    @property
    def may_interpret(self) -> bool:
        """On the host, bringing data back is only a copy."""
        return default_device().type == "cpu"

    def compile(self, graph: Graph) -> Executable:
        with metrics.timed("XlaLowerTime"):
            lowered = to_stablehlo(graph, self._devices[graph.device])
        with metrics.timed("XlaCompileTime"), exact_numerics():
            compiled = lowered.compile(_COMPILER_OPTIONS)
        metrics.increment("XlaLoweredNodes", len(graph.nodes))
        return XlaExecutable(compiled, graph)

    def text(self, graph: Graph) -> str:
        return to_stablehlo(graph, self._devices[graph.device]).as_text()

    def upload(self, tensor: torch.Tensor, device: Device) -> Any:
        if tensor.dtype not in TO_JAX:
            return tensor
        # XLA shares memory that is dense and aligned, and never donates what it does not own.
        with jax.enable_x64(True):
            return jax.device_put(to_numpy(tensor), self._devices[device], may_alias=True)

    def upload_scalars(self, values: Sequence[Any], dtype: torch.dtype, device: Device) -> Any:
        # An executable takes a NumPy array for far less than `device_put` costs.
        return vector_of(values, dtype).numpy()

    def download(self, data: Any) -> torch.Tensor:
        if not isinstance(data, jax.Array):
            return torch.as_tensor(data, device="cpu")
        if [each.platform for each in data.devices()] == ["cpu"]:
            # While the tensor lives, XLA copies this buffer instead of donating it.
            return from_dlpack(data.block_until_ready())
        flat = torch.from_numpy(meshes.gathered(data).reshape(-1).view(np.uint8))
        return flat.view(TO_TORCH[data.dtype]).reshape(data.shape)

    def wait(self, data: Any) -> None:
        if isinstance(data, jax.Array):
            data.block_until_ready()

    def type_of(self, data: Any) -> tuple[torch.dtype, Sequence[int]]:
        return TO_TORCH.get(data.dtype, data.dtype), data.shape

    def supported_ops(self) -> Collection[Op]:
        return _ops_with_rules()

    def supports(self, node: Node) -> bool:
        return can_lower(node)

    def decompositions(self) -> Mapping[Op, Callable[..., Any]]:
        return _decompositions()

    def devices(self) -> Sequence[Device]:
        return list(self._devices)

    def default_device(self) -> Device:
        chosen = jax.default_device.value
        matches = (ours for ours, its in self._devices.items() if chosen in (its, its.platform))
        gpus = [each for each in self._devices if each.type == "cuda"]
        return next(matches, gpus[hardware.local_rank() % len(gpus)] if gpus else self.devices()[0])

    def open_mesh(self, size: int) -> None:
        meshes.open_mesh(size, is_started="_devices" in vars(self))

    def shard(self, data: Any, sharding: Sharding) -> Any:
        if not isinstance(data, torch.Tensor):
            return meshes.put(data, sharding)
        return meshes.put(to_numpy(data), sharding) if data.dtype in TO_JAX else data

    def sharding_of(self, data: Any) -> Sharding | None:
        return meshes.from_jax(data.sharding) if isinstance(data, jax.Array) else None

    def serialize(self, executable: Executable) -> bytes | None:
        assert isinstance(executable, XlaExecutable)
        if jax.process_count() > 1:  # A check gathers tensors, so all must check the same runs.
            return None
        try:
            return pickle.dumps(serialize_executable.serialize(executable.compiled))
        except (ValueError, NotImplementedError):  # Not every PJRT plug-in can.
            return None

    def deserialize(self, payload: bytes, graph: Graph) -> Executable:
        devices = meshes.devices_of(graph.mesh) if graph.mesh else [self._devices[graph.device]]
        code, inputs, outputs = pickle.loads(payload)
        with exact_numerics():
            compiled = serialize_executable.deserialize_and_load(
                code, inputs, outputs, backend=devices[0].client, execution_devices=devices
            )
        return XlaExecutable(compiled, graph)

    def cache_key(self) -> str:
        kinds = [(d.device_kind, d.client.platform_version) for d in self._devices.values()]
        flags = [os.environ.get(name, "") for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")]
        versions = [importlib.metadata.version(name) for name in ("jax", "jaxlib")]
        return repr((versions, kinds, flags, jax.process_count()))


def _host_devices() -> Sequence[Any]:
    try:
        return jax.local_devices(backend="cpu")
    except RuntimeError:  # JAX_PLATFORMS leaves the CPU out.
        return []


@functools.cache
def _ops_with_rules() -> frozenset[Op]:
    packets = {name.partition(".")[0] for name in RULES if "::" not in name}
    ops = (op for packet in packets for op in overloads_of(packet))
    return frozenset(op for op in ops if rule_named(op.name()) and not schema_of(op).is_mutable)


@functools.cache
def _decompositions() -> Mapping[Op, Callable[..., Any]]:
    table = functional_decompositions()
    return {
        op: function
        for op, function in table.items()
        if rule_named(op.name()) is None and schema_of(op).name not in _NOT_DECOMPOSED
    }
