"""Runs any pure rule: gradient preparation, kernels, row updates, replicas and state."""
