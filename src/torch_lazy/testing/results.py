"""How each subject went, and the file that lets a run resume."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(slots=True)
class Result:
    suite: str
    name: str
    cases: int = 0
    float32_cases: int = 0
    failures: list[str] = field(default_factory=list)
    fallbacks: list[str] = field(default_factory=list)
    float32_fallbacks: list[str] = field(default_factory=list)
    pending: list[int] = field(default_factory=list)
    """Where subjects share graphs: the first case of each piece that is still to be run."""


class ResultsFile:
    """JSON lines: the run's settings, then results as they arrive. A subject's last one counts."""

    def __init__(self, path: Path | None, settings: dict[str, Any]) -> None:
        self._path = path
        self.results: dict[str, Result] = {}
        if path is None:
            return
        text = path.read_text() if path.exists() else ""
        if not text:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(settings) + "\n")
            return
        # A run that was killed may have left half a line.
        header, *lines, unfinished = text.split("\n") if "\n" in text else (text, "")
        if header != json.dumps(settings):
            raise ValueError(
                f"{path} is not from a run with these settings; delete it or name another file\n"
                f"  it begins: {header[:300]}\n  this run:  {json.dumps(settings)}"
            )
        try:
            self.results = {each.name: each for each in (Result(**json.loads(x)) for x in lines)}
        except (TypeError, ValueError) as error:
            raise ValueError(f"{path} is damaged ({error}); delete it to start again") from None
        if unfinished:
            path.write_text(text.removesuffix(unfinished))

    def add(self, result: Result) -> None:
        self.results[result.name] = result
        if self._path is not None:
            with self._path.open("a") as file:
                file.write(json.dumps(dataclasses.asdict(result)) + "\n")
