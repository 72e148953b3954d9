"""Plans: the structure once, and then only values."""
