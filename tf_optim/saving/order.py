"""Where the scalars stand in `optimizer.variables` and in the list from `get_weights`.

Plain lists and checkpoints of `optimizer.variables` go by position, so this is a part of the
saved format.
"""

from __future__ import annotations

from tf_optim._state.optimizer_state import OptimizerState
from tf_optim.registry import BUILT_IN


def leading_scalars(state: OptimizerState) -> list[str]:
    """Returns the names of the scalars that come before the slots."""
    names = ["iteration"]
    if state.rate_is_number:
        names.append("learning_rate")
    trailing = trailing_scalars(state)
    return names + [name for name in state.initial_shared_scalars if name not in trailing]


def trailing_scalars(state: OptimizerState) -> list[str]:
    """Returns the names of the scalars that come after the slots."""
    names = ["skipped_steps", "skipped_in_a_row"]
    prodigy = BUILT_IN["prodigy"].cls.rule.reduction
    for algorithm, scalars in state.shared_scalars.items():
        # A rule that is derived from Prodigy's has its scalars, and their places.
        if algorithm.rule.reduction and algorithm.rule.reduction.initial is prodigy.initial:
            names.append(scalars["s_norm"].name)
    return names
