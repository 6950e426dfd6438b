"""Where data is kept: the hardware, the caching allocator and the weight cache.

Imports `graph` and the packages that it imports.
"""
