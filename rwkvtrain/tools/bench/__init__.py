"""The parts of `rwkvtrain bench`."""
