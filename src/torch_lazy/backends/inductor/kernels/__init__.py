"""Our own C++ kernels for the CPU: float32 matmuls, attention, and functions on vectors."""
