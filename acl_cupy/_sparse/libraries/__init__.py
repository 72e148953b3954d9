"""The sparse matrices of SciPy, CuPy and PyTorch."""
