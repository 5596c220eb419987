"""Fused ops and recurrences, each as (inputs, state) -> (output, state), on three backends."""
