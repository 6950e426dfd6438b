"""From a program to the pure graphs that a backend compiles, for fixed or symbolic sizes.

Imports `trace` and the packages that it imports.
"""
