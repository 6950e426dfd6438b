"""Recording: recorders generated from schemas, the tape, and each device's pending work.

Imports `backends` and the packages that it imports. It never calls the runtime: an op that cannot
be recorded is handed to a function that the caller supplies.
"""
