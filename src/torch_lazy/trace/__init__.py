"""Recording: buffers, the tape, recorders generated from schemas, shape inference, and the
lowering of a tape to a pure graph.

Imports `graph`, `_torch`, `metrics` and `config`. It never calls the runtime: an op that cannot be
recorded is handed to a function that the caller supplies.
"""
