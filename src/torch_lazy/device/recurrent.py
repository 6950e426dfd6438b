"""Packed sequences. PyTorch's own definitions of the recurrent layers record as they are."""

from torch_lazy._torch.dispatch import Kernel, aten, composite_kernel

# It reads the lengths, which are on the CPU, and only slices and joins the data. Its second result
# must stay on the CPU too.
_pack = aten._pack_padded_sequence.default
KERNELS: dict[str, Kernel] = {_pack.name(): composite_kernel(_pack)}
