"""Planners of the dot products and the losses."""
