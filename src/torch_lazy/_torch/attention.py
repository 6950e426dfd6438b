"""The CPU's fused attention, and its test of when that applies. Neither has a public name."""

from typing import Any

import torch
from torch.nn.attention import SDPBackend

from torch_lazy._torch.dispatch import aten
from torch_lazy._torch.modes import bare_kernels, no_overrides


def picks_flash_on_cpu(*args: Any, **kwargs: Any) -> bool:
    """Whether `scaled_dot_product_attention` would fuse for CPU tensors laid out like these."""

    def stand_in(x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return x
        # Its memory is never touched.
        empty = torch.empty_strided(
            _examples(x.shape), _examples(x.stride()), dtype=x.dtype, device="cpu"
        )
        return empty.requires_grad_(x.requires_grad)

    with bare_kernels(), no_overrides():
        choice = aten._fused_sdp_choice.default(*map(stand_in, args), **kwargs)
    return bool(choice == SDPBackend.FLASH_ATTENTION.value)


def _examples(sizes: Any) -> list[int]:
    """Under `torch.compile` a size may be a symbol; `int` would tie the graph to its value."""
    return [n if type(n) is int else n.node.hint or 2 for n in sizes]


def cpu_flash_attention(*args: Any, **kwargs: Any) -> torch.Tensor:
    output: torch.Tensor = aten._scaled_dot_product_flash_attention_for_cpu(*args, **kwargs)[0]
    return output
