"""Signatures, docstrings and option checks of the array API.

PyTorch's side is imported where a tensor arrives, by a plain `import`, which costs a fifth of a relative one per call.
"""
