"""Processes, precision and the optimizer. Only this package imports Accelerate and DeepSpeed."""
