"""How an operator is registered with PyTorch, differentiated and sharded."""
