"""Optimizer state as saved data, the same in every container."""
