"""Sparse matrices in blocks. Importing this imports Dask."""
