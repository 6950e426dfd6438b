"""Rewrites of a graph that suit any backend, and the pipeline that runs a list of them."""
