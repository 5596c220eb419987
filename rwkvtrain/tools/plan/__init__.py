"""The parts of `rwkvtrain plan`."""
