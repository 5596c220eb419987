"""A run: its set-up, the loop, checkpoints, resuming, metrics and signals."""
