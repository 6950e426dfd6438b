"""Eager's arithmetic in Inductor's loops. Only a compile imports this."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def eager_arithmetic() -> Iterator[None]:
    yield
