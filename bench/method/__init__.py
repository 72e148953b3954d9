"""How it is measured: the machine, its buffers and clock, and the checks and turns of a case."""
