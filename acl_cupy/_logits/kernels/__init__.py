"""The losses from logits: what each one is, how tokens are shared among threads, and the programs."""
