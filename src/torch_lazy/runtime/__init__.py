"""Running the tape: the executor, its caches, the interpreter, compiles and compiled runs.

Imports `trace` and the packages that it imports.
"""
