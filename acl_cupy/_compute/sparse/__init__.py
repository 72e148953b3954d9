"""The eager sparse calls, and the structures that plans keep."""
