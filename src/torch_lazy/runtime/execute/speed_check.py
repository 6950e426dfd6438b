"""Finding out whether an executable is slower than the interpreter."""

SAMPLES = 3
MARGIN = 1.25
SLACK_SECONDS = 2e-4


class SpeedCheck:
    """An executable that looks slower in its first runs then takes turns with the interpreter.

    Each side counts with its best run: other work on the machine only ever adds time.
    """

    def __init__(self, interpreted: float | None) -> None:
        """Times are for each unit of work, so that runs of different sizes can be compared."""
        self.is_open = interpreted is not None
        self.is_too_slow = False
        self.interpreted = interpreted or 0.0
        self.compiled = float("inf")
        self._runs = 0

    @property
    def wants_interpreter(self) -> bool:
        return self.is_open and self._runs >= SAMPLES and (self._runs - SAMPLES) % 2 == 0

    def enter(self, seconds: float, work: int) -> None:
        """The time of a run on the side whose turn it was."""
        rate = seconds / work
        if self.wants_interpreter:
            # What was measured before may come from a less busy time, or from another process.
            self.interpreted = rate if self._runs == SAMPLES else min(self.interpreted, rate)
        else:
            self.compiled = min(self.compiled, rate)
        self._runs += 1
        is_slower = self.compiled > self.interpreted * MARGIN + SLACK_SECONDS / work
        if self._runs == 3 * SAMPLES:
            self.is_open, self.is_too_slow = False, is_slower
        elif self._runs <= SAMPLES and not is_slower:
            self.is_open = False
