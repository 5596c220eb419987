"""Settings, the flags and recipes that give them, and the schedule. Nothing here imports torch."""
