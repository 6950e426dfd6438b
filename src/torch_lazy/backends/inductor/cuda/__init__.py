"""Running Inductor's Triton kernels."""
