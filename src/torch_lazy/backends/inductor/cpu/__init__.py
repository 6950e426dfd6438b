"""Building Inductor's C++ into one library, and running it."""
