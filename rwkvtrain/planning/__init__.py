"""What a run will cost in time, memory and disk, and which settings would serve better."""
