"""The eager calls. Each describes its operands, looks up a plan, allocates and runs."""
