"""How kernels visit strided operands that broadcast."""
