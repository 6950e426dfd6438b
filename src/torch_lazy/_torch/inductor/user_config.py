"""What a program has set in `torch._inductor.config`, found without importing Inductor."""

import importlib
import sys
from typing import Any

_WITHOUT_EFFECT = ("trace.", "compile_threads", "worker_start_method", "deterministic")
"""The last follows `torch.use_deterministic_algorithms`, which a graph's flags hold."""


def overrides() -> dict[str, Any]:
    """As this thread's context has them."""
    config: Any = sys.modules.get("torch._inductor.config")
    return {
        name: value
        for name, entry in getattr(config, "_config", {}).items()
        if not (entry.alias or config._is_default(name) or name.startswith(_WITHOUT_EFFECT))
        and (value := getattr(config, name)) != entry.default
    }


def overriding(values: dict[str, Any]) -> Any:
    """A context manager."""
    return importlib.import_module("torch._inductor.config").patch(values)
