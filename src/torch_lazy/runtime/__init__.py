"""Running the tape: the executor, its cache of graphs, the interpreter and compiled runs.

Imports `trace`, `backends`, `graph`, `_torch`, `metrics` and `config`.
"""
