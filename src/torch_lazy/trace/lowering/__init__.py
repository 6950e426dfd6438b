"""From a program, with its windows, writes and scalars, to a pure graph."""
