"""Whether an op writes to memory that it also reads or writes through another operand."""

from collections.abc import Sequence
from typing import Any

from torch_lazy.trace.ops.signature import Signature
from torch_lazy.trace.storage.buffer import Buffer
from torch_lazy.trace.storage.layout import Layout


def writes_overlap(signature: Signature, buffers: Sequence[Any], offsets: Sequence[Any]) -> bool:
    """True where eager might raise, or give a result that depends on the kernel's loop order.

    A pure graph reads before it writes, so it can stand only for the other calls.
    """
    layouts = signature.operands
    for i in signature.written:
        for j, buffer in enumerate(buffers):
            if j == i or buffer is not buffers[i]:
                continue
            same = layouts[i] is layouts[j] and offsets[i] == offsets[j]
            if same and signature.operator.may_overwrite(j) and j not in signature.written:
                continue
            if not _disjoint(buffer, layouts[i], offsets[i], layouts[j], offsets[j]):
                return True
    return False


def _disjoint(buffer: Buffer, a: Layout, a_offset: int, b: Layout, b_offset: int) -> bool:
    a_start, b_start = a_offset * a.dtype.itemsize, b_offset * b.dtype.itemsize
    if a_start + a.nbytes <= b_start or b_start + b.nbytes <= a_start:
        return True
    if a.dtype is not b.dtype:
        return False
    # Interleaved views, such as two columns: apart if they are apart along some dimension.
    total = buffer.layout.nbytes // a.dtype.itemsize
    a_box, b_box = a.grid(total, a_offset), b.grid(total, b_offset)
    if a_box is None or b_box is None or [x[0] for x in a_box] != [x[0] for x in b_box]:
        return False
    for (_, i, m, p), (_, j, n, q) in zip(a_box, b_box, strict=True):
        if i + (m - 1) * p < j or j + (n - 1) * q < i or (p == q and (i - j) % p):
            return True
    return False
