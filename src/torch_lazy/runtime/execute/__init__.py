"""Carrying out a run, by the interpreter or by an executable, and what follows if it fails."""
