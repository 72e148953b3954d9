"""Planners of the sparse operators."""
