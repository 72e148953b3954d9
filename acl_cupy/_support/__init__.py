"""Matrix files, references and versions, for the command and the benchmark."""
