"""What a step computes, as pure functions of tensors.

Nothing here knows of variables, XLA or replicas.
"""
