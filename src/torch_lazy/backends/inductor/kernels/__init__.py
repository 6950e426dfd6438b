"""Our own C++ for the CPU: float32 matmuls, attention, convolutions and functions on vectors."""
