"""What is measured: the inputs, each operator's contenders, and the order of a run."""
