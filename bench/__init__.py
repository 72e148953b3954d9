"""The benchmark, `python -m bench`, and the check for a machine with a GPU, `python -m bench.gpu_check`."""
