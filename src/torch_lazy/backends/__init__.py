"""What compiles a graph: the contract, the registry and the built-in backends.

Imports `graph`, `_torch`, `worker`, `metrics` and `config`.
"""
