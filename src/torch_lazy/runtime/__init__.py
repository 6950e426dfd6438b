"""Running the tape: the executor, its caches, the interpreter, compiles and compiled runs.

Imports `lowering` and the packages that it imports.
"""
