"""The parts of `rwkvtrain doctor`."""
