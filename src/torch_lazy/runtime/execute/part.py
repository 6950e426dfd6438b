"""One call of a region, as a run of its own that borrows its values from the whole run."""

from typing import Any

from torch_lazy.lowering.regions.outline import Call
from torch_lazy.trace.run import Run


class Part(Run):
    """Its slots and numbers are the region's. A slot that a later call uses counts as live."""

    def __init__(self, whole: Run, call: Call) -> None:
        self.tape, self.errors, self.unawaited = whole.tape, whole.errors, whole.unawaited
        self.numbers = list(map(whole.numbers.__getitem__, call.numbers))
        live: dict[int, Any] = dict.fromkeys(call.handed_on)
        live.update((i, None) for i, slot in enumerate(call.slots) if slot in whole.live)
        self.live, self.values, self.done, self.is_settled = live, {}, 0, False
        self._whole, self._call = whole, call

    def __enter__(self) -> None:
        """The whole run lets go of the inputs, so that one which dies here can be freed."""
        take, slots = self._whole.values.pop, self._call.slots
        self.values = {i: take(slots[i]) for i in self._call.inputs}

    def __exit__(self, *error: object) -> None:
        """Unless it is settled, the inputs go back, and its ops are still to be done."""
        values, slots = self.values, self._call.slots
        kept = self.live if self.is_settled else self._call.inputs
        self._whole.values.update([(slots[i], values[i]) for i in kept])
        values.clear()
        if self.is_settled:
            self._whole.done = self._call.end

    def settle(self) -> None:
        self.is_settled = True
