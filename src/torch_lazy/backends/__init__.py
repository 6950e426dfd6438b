"""What compiles a graph: the contract, the registry and the built-in backends.

Imports `memory` and the packages that it imports.
"""
