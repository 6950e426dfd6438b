"""Running a backend's passes."""

import sys
from collections.abc import Callable, Collection, Mapping

from torch_lazy.config import config
from torch_lazy.graph.ir import Graph

Pass = Callable[[Graph], Graph]


def run_passes(graph: Graph, passes: Mapping[str, Pass], skipped: Collection[str]) -> Graph:
    """In order. With `config.print_passes`, each one's graph is printed and checked."""
    _show(graph, "lowering")
    for name, rewrite in passes.items():
        if name not in skipped:
            graph = rewrite(graph)
            _show(graph, name)
    return graph


def _show(graph: Graph, stage: str) -> None:
    if config.print_passes:
        print(f"# After {stage}\n{graph}", file=sys.stderr)
        graph.check()
