"""How a tensor is divided among a grid of devices."""

import json
from typing import NamedTuple

from torch_lazy._torch.library import define


class Sharding(NamedTuple):
    mesh_shape: tuple[int, ...]
    axis_names: tuple[str, ...]
    spec: tuple[tuple[str, ...], ...] = ()
    """For each leading dimension, the mesh's axes that divide it. Along the others it is copied."""

    def with_spec(self, spec: object) -> "Sharding":
        """In one form for equal divisions: no axis of size 1, and no empty tuple at the end."""
        sizes = dict(zip(self.axis_names, self.mesh_shape, strict=True))
        groups = [tuple(x for x in axes_in(each) if sizes[x] > 1) for each in axes_in(spec)]
        while groups and not groups[-1]:
            groups.pop()
        return self._replace(spec=tuple(groups))

    @property
    def replicated(self) -> "Sharding":
        return self._replace(spec=())

    def text(self) -> str:
        return json.dumps(self)

    @staticmethod
    def from_text(text: str) -> "Sharding":
        shape, names, spec = json.loads(text)
        return Sharding(tuple(shape), tuple(names), tuple(map(tuple, spec)))


def axes_in(entry: object) -> tuple[str, ...]:
    """A name, several names or None, as a tuple."""
    return (entry,) if isinstance(entry, str) else tuple(entry or ())  # type: ignore[arg-type]


SHARD = define(
    "shard(Tensor self, str sharding) -> Tensor", lambda x, _: x.clone(), lambda x, _: x.clone()
)
"""The same values, divided as `Sharding.from_text` says."""
