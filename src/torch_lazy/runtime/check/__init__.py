"""Comparing an executable with the interpreter before it is trusted, and blaming an op."""
