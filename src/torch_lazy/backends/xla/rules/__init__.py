"""One short function for each op, by family. `table` says how they are written."""

from torch_lazy.backends.xla.rules import (  # noqa: F401  Importing a family enters its rules.
    activations,
    attention,
    bags,
    convolution,
    factories,
    fft,
    grids,
    indexing,
    linalg,
    losses,
    matmul,
    normalization,
    pointwise,
    pooling,
    reductions,
    resampling,
    shapes,
    sorting,
    special,
)
