"""One call of a region, as a run of its own that borrows its values from the whole run."""

from typing import Any

from torch_lazy.lowering.regions.outline import Call
from torch_lazy.trace.run import Run


class Kept:
    """The slots of a call that are live: at the cut, or because a later call uses them."""

    def __init__(self, call: Call, whole: Run) -> None:
        alive = (i for i, slot in enumerate(call.slots) if slot in whole.live)
        self.own: dict[int, Any] = dict.fromkeys([*call.handed_on, *alive])
        self.slots = [call.slots[i] for i in self.own]


class Part(Run):
    """Its slots and numbers are the region's. A step makes many, so no loop here is Python's."""

    done = 0
    is_settled = False

    def __init__(self, whole: Run, call: Call, kept: Kept) -> None:
        self.tape, self.errors, self.unawaited = whole.tape, whole.errors, whole.unawaited
        self.numbers = list(map(whole.numbers.__getitem__, call.numbers))
        self.live, self.values = kept.own, {}
        self.slots = call.slots
        """The whole run's, by its own."""
        self._whole, self._call, self._kept = whole, call, kept

    def __enter__(self) -> None:
        """The whole run lets go of the inputs, so that one which dies here can be freed."""
        taken = map(self._whole.values.pop, self._call.input_slots)
        self.values = dict(zip(self._call.inputs, taken, strict=True))

    def __exit__(self, *error: object) -> None:
        """Unless it is settled, the inputs go back, and its ops are still to be done."""
        whole, call = self._whole, self._call
        own, slots = call.inputs, call.input_slots
        if self.is_settled:
            own, slots, whole.done = self.live, self._kept.slots, call.end  # type: ignore[assignment]
        whole.values.update(zip(slots, map(self.values.__getitem__, own), strict=True))
        self.values.clear()

    def drop_dead(self) -> None:
        """It has no buffers."""

    def settle(self) -> None:
        self.is_settled = True
