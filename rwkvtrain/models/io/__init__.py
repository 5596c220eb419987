"""Reading models from files, and writing them for other programs."""
