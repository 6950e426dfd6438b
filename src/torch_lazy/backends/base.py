"""The contract between the core and a compiler."""

import abc
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

import torch

from torch_lazy import native
from torch_lazy._torch.dispatch import Op
from torch_lazy.graph import Device, Graph, Node
from torch_lazy.graph.sharding import Sharding
from torch_lazy.memory import hardware

Executable: TypeAlias = Callable[..., Sequence[Any]]

unapplied_patches: dict[str, str] = {}
"""For `explain()`: each tuning of a compiler that did not fit its version, and the error."""


class Backend(abc.ABC):
    """Turns graphs into functions. `compile` is the only required method.

    The core compiles one graph at a time, and runs one at a time. In the background, compiling
    goes on beside running: in another process if the backend can be imported there and has
    `serialize`, and otherwise on a thread.
    """

    @abc.abstractmethod
    def compile(self, graph: Graph) -> Executable:
        """Return a function that takes the graph's inputs positionally and returns its outputs.

        `return graph.to_fx()` is a working implementation. Inputs and outputs are CPU tensors,
        whose strides are the backend's choice, unless it owns its data. The core keeps the outputs
        and may later write to them or donate them, so each run must return new ones.
        """

    accepts_donations = False
    """Set this to get `graph.donations`, the only inputs that an executable may overwrite."""

    accepts_sizes = False
    """Set this to get one graph for many shapes. It has `symbols`, and a `Size` in place of each
    integer that varies. Its executable takes the symbols' values after the inputs."""

    accepts_regions = False
    """Set this to get a large graph's regions first, each as a graph: a layer that repeats comes
    once. If the backend can be serialised, several workers may compile them at the same time."""

    _takes_recurrent_ops = False
    """Whether a recurrent layer may be recorded whole, as ops that only PyTorch can run."""

    _serves_any_gpu = False
    """Whether what was compiled for one GPU can be loaded for another of its model."""

    def fits_sizes(self, executable: Executable, sizes: Sequence[int]) -> bool:
        """Whether what the compiler assumed of the symbols holds for these values."""
        return True

    def text(self, graph: Graph) -> str:
        """The graph as this backend's compiler sees it."""
        return str(graph)

    # Owning the data: override `upload` and `download`, and data stays here between steps.

    def upload(self, tensor: torch.Tensor, device: Device) -> Any:
        """Turn a CPU tensor into data of any type, which executables then take and return.

        The core never uses the tensor again, so the data may share its memory.
        """
        return hardware.send(tensor) if hardware.on_gpu else tensor

    def upload_scalars(self, values: Sequence[Any], dtype: torch.dtype, device: Device) -> Any:
        """Turn Python numbers into a vector. A graph's run-time scalars arrive so, on each run."""
        return self.upload(vector_of(values, dtype), device)

    def download(self, data: Any) -> torch.Tensor:
        """The data as a CPU tensor, once it is ready.

        The core neither writes to the tensor nor keeps it, so it may share the data's memory.
        """
        return data

    def wait(self, data: Any) -> None:  # noqa: B027
        """Block until an executable's result is ready, if it can be returned before then."""

    def type_of(self, data: Any) -> tuple[torch.dtype, Sequence[int]] | None:
        """The data's dtype and shape. Without them, a wrong result is noticed only on download."""
        return (data.dtype, data.shape) if isinstance(data, torch.Tensor) else None

    @property
    def owns_data(self) -> bool:
        return type(self).upload is not Backend.upload

    @property
    def may_interpret(self) -> bool:
        """Whether a graph that is not compiled yet may be interpreted, which downloads its inputs.

        Assign True or False in the class to choose.
        """
        return not self.owns_data

    # Supporting only some ops: the core decomposes what it can, and runs the rest itself.

    def supported_ops(self) -> Collection[Op] | None:
        """The overloads that `compile` can take, or None for all of them."""
        return None

    def supports(self, node: Node) -> bool:
        """Whether `compile` can take this node. Override it to look at dtypes or arguments too."""
        ops = self.supported_ops()
        return ops is None or node.op in ops

    def decompositions(self) -> Mapping[Op, Callable[..., Any]]:
        """Functions that define ops by simpler ones, such as `torch.export.default_decompositions`.

        A node is replaced by its decomposition if the backend supports every node of that.
        """
        return {}

    fallback_device = torch.device("cpu")
    """Where PyTorch runs the nodes that this backend does not support."""

    # Devices. `lazy:N` is the one with ordinal N among those of the type in use.

    def devices(self) -> Sequence[Device]:
        """List `Device("cuda", N)` to be given PyTorch's CUDA tensors, unless you own the data."""
        return [Device("cpu", 0)]

    def default_device(self) -> Device:
        """What plain "lazy" means. It is asked once, for the process's first lazy tensor."""
        return self.devices()[0]

    def compilation_devices(self, device: Device) -> Sequence[Device]:
        """The `graph.devices` of a graph that runs on `device`, such as a mesh that holds it."""
        return [device]

    # Sharding, for a backend that owns its data: override all three. See `graph.mesh`.

    def open_mesh(self, size: int) -> None:
        """Get ready for a mesh of that many devices, or raise ValueError."""
        raise NotImplementedError(f"{type(self).__name__} has shard() but no open_mesh()")

    def shard(self, data: Any, sharding: Sharding) -> Any:
        """A CPU tensor, or this backend's data, as data that is divided in that way."""
        raise NotImplementedError

    def sharding_of(self, data: Any) -> Sharding | None:
        """None for data that is on no mesh. Make it with `Sharding.with_spec`."""
        return None

    # The disk cache: override `serialize` and `deserialize` to use it.

    def serialize(self, executable: Executable) -> bytes | None:
        """The executable as bytes, or None if it is not to be stored."""
        return None

    def deserialize(self, payload: bytes, graph: Graph) -> Executable:
        """The executable that `serialize` was given. If this raises, the graph is compiled anew."""
        raise NotImplementedError(f"{type(self).__name__} has serialize() but no deserialize()")

    def cache_key(self) -> str:
        """All that an executable depends on besides its graph: versions, settings, hardware."""
        return ""

    def set_seed(self, seed: int) -> None:  # noqa: B027
        """Take the user's seed before the next run, for hardware with randomness of its own."""

    def close(self) -> None:  # noqa: B027
        """Release what the backend holds. Called once, when the process exits."""


def vector_of(values: Sequence[Any], dtype: torch.dtype) -> torch.Tensor:
    vector = native.library.vector_of(tuple(values), dtype) if native.is_on else None
    return torch.tensor(values, dtype=dtype, device="cpu") if vector is None else vector


def serializes(backend: Backend) -> bool:
    """Whether its executables can be stored on disk, or come from another process."""
    return type(backend).serialize is not Backend.serialize


def shards(backend: Backend) -> bool:
    return backend.owns_data and type(backend).shard is not Backend.shard


class BackendUnavailable(RuntimeError):
    """A backend cannot compile on this machine, so all its graphs are interpreted."""
