"""The parts of `rwkvtrain report`."""
