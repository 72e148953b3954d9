"""Runs the CUDA kernels on the CPU, for development without a GPU."""

from .device import Emulator

__all__ = ["Emulator"]
