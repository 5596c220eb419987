"""Errors, the console, atomic files, the Hub and the hardware: what every package needs."""
