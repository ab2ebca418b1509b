"""How TensorFlow runs a step: its stages, kernels, sparse rows, replicas and sharding.

Start at `step`.
"""
