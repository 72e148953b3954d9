"""The registered PyTorch operators, a file per family.

The array API imports a family when it first meets a tensor, even while `torch.compile` traces it.
"""
