"""Adapters for other libraries. Each is imported by name, since it imports its library.

Imports `device` and the packages that it imports.
"""
