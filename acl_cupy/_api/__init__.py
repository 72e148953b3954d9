"""Signatures, docstrings and option checks of the array API."""
