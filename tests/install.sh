#!/usr/bin/env bash
# A wheel and a git URL each install into a clean environment, and run outside the checkout.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

check() {
    "${PYTHON:-python3}" -m venv "$1"
    "$1/bin/pip" install --quiet --constraint "$root/constraints.txt" "$2"
    TORCH_LAZY_COMPILE=blocking "$1/bin/python" - <<'PY'
from importlib.resources import files

import torch
import torch_lazy

assert "site-packages" in torch_lazy.__file__, torch_lazy.__file__
assert files("torch_lazy").joinpath("py.typed").is_file()
assert (torch.arange(3, device="lazy") * 2 + 1).tolist() == [1, 3, 5]
assert torch_lazy.metrics.counter_value("ExecuteCompiled") == 1
torch_lazy.config.native = "on"
assert (torch.arange(3, device="lazy") * 2 + 1).tolist() == [1, 3, 5]
PY
    echo "$1: ok"
}

"${PYTHON:-python3}" -m venv builder
builder/bin/pip wheel --quiet --no-deps "$root"
check wheel ./torch_lazy-*.whl
check git "git+file://$root"
