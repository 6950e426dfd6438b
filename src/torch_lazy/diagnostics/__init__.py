"""Reports on what the device does.

Imports every package but `integrations` and `testing`.
"""
