"""Recording: buffers, the tape, recorders generated from schemas, shape inference, and the
lowering of a tape to a pure graph.

Imports `backends` and the packages that it imports. It never calls the runtime: an op that cannot
be recorded is handed to a function that the caller supplies.
"""
