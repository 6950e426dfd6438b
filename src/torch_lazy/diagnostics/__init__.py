"""Reports on what the device does.

Imports `device` and the packages that it imports.
"""
