"""Plans, compiles and launches kernels, on a GPU or in the interpreter."""
