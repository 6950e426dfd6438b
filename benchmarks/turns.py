"""Worker processes that take turns, so that a change in the machine's speed reaches all of them."""

import json
import statistics
import subprocess
import sys
from collections.abc import Iterable

_PREFIX = "figures: "


def serve(steps: Iterable[dict]) -> None:
    """In a worker: for each line of input, take one step and print its figures."""
    for _, figures in zip(sys.stdin, steps, strict=False):
        print(_PREFIX + json.dumps(figures), flush=True)


def take_turns(commands: dict[str, list[str]], steps: int) -> dict[str, list[dict]]:
    """Each worker's figures, step by step. One that dies has fewer; its error is on stderr."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    workers = {name: subprocess.Popen(command, **pipes) for name, command in commands.items()}
    results = {name: [] for name in commands}
    for step in range(steps):
        for name, worker in workers.items():
            if len(results[name]) == step and worker.poll() is None:
                print(file=worker.stdin, flush=True)
                line = next((x for x in worker.stdout if x.startswith(_PREFIX)), None)
                results[name] += [json.loads(line.removeprefix(_PREFIX))] if line else []
    for worker in workers.values():
        worker.communicate()
    return results


def spread(values: list[float]) -> str:
    """The median, with the quartiles."""
    low, median, high = statistics.quantiles(values, n=4)
    return f"{median:.2f} ({low:.2f} to {high:.2f})"
