"""Shardings in JAX's terms, and joining the processes that form one mesh."""

import functools
import math
import os
import socket
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from torch.distributed.rendezvous import rendezvous

from torch_lazy.graph.sharding import Sharding

_JOIN_EARLY = (
    "; to join the other processes, make the Mesh before the first lazy tensor, or call "
    "jax.distributed.initialize() first"
)
_MORE_CPUS = "; for more CPU devices, set JAX_NUM_CPU_DEVICES"


def open_mesh(size: int, is_started: bool) -> None:
    """JAX can join other processes only before it has started."""
    is_apart = int(os.environ.get("WORLD_SIZE") or 1) > 1 and not jax.distributed.is_initialized()
    if is_apart and not is_started:
        _join()
    count = jax.device_count()
    if size > count or (size < count and jax.process_count() > 1):
        advice = _MORE_CPUS if jax.default_backend() == "cpu" else ""
        advice = _JOIN_EARLY if is_apart and is_started else advice * (size > count)
        raise ValueError(f"the mesh has {size} devices, but XLA has {count}{advice}")


def _join() -> None:
    """torchrun has taken its own port, so rank 0 names a free one through torchrun's store."""
    store, rank, count = next(rendezvous("env://"))
    key = f"torch_lazy/port/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    if rank == 0:
        with socket.socket() as probe:
            probe.bind((os.environ["MASTER_ADDR"], 0))
            port = probe.getsockname()[1]
        store.set(key, str(port))
    address = f"{os.environ['MASTER_ADDR']}:{store.get(key).decode()}"
    gpus = (
        [int(os.environ["LOCAL_RANK"])] if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1 else None
    )
    jax.distributed.initialize(address, count, rank, gpus)


def devices_of(sharding: Sharding) -> list[Any]:
    return jax.devices()[: math.prod(sharding.mesh_shape)]


@functools.lru_cache(maxsize=1024)
def to_jax(sharding: Sharding) -> NamedSharding:
    grid = np.reshape(devices_of(sharding), sharding.mesh_shape)
    spec = PartitionSpec(*(each or None for each in sharding.spec))
    return NamedSharding(jax.sharding.Mesh(grid, sharding.axis_names), spec)


@functools.lru_cache(maxsize=1024)
def from_jax(sharding: Any) -> Sharding | None:
    if not isinstance(sharding, NamedSharding):
        return None
    mesh = sharding.mesh
    return Sharding(tuple(mesh.axis_sizes), tuple(mesh.axis_names)).with_spec(sharding.spec)


def put(data: Array | np.ndarray, sharding: Sharding) -> Array:
    """Each process has the whole of an array that is on no mesh, and takes its own pieces."""
    target = to_jax(sharding)
    with jax.enable_x64(True):
        if isinstance(data, Array) and data.sharding.device_set == target.device_set:
            return jax.device_put(data, target)
        whole = np.asarray(data)
        # Copies, since a piece that shared the array's memory would keep all of it.
        return jax.make_array_from_callback(whole.shape, target, lambda at: np.array(whole[at]))


def gathered(data: Array) -> np.ndarray:
    """Every process of the mesh must ask, unless each has it whole."""
    if not data.is_fully_addressable and not data.is_fully_replicated:
        with jax.enable_x64(True):
            data = jax.device_put(data, NamedSharding(data.sharding.mesh, PartitionSpec()))  # type: ignore[attr-defined]
    return np.array(data)
