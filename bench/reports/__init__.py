"""What a run's rows come to: tables, targets, plots and comparisons."""
