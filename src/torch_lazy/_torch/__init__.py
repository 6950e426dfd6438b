"""Every private PyTorch name that torch_lazy calls or patches, by topic, each with its reason.

Imports only `interrupts`.
"""
