"""The losses from logits and from hidden states."""
