"""Hand-written building blocks that generated kernels call."""
