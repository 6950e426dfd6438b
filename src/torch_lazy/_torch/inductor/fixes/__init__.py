"""Patches without which Inductor's answers are not eager's. One that fails stops the compile."""
