"""Where a run stands, and why it has stopped."""

from __future__ import annotations

import enum
from typing import NamedTuple


class Phase(enum.IntEnum):
    """What the next evaluation is for, or why there is none. Saved state holds these numbers."""

    START = 0  # at the best point, whose loss is unknown
    REPEAT = 1  # there again, to see that the loss is not random
    SEARCH = 2  # a trial of the line search
    STALLED = 3  # at the best point, to see why the line search has found nothing lower
    SMALL_GRADIENT = 4
    SMALL_DECREASE = 5
    PRECISION = 6
    STUCK = 7
    NOT_FINITE = 8
    RANDOM = 9
    NEW_DATA = 10


FIRST_STOP = Phase.SMALL_GRADIENT
CONVERGED = (Phase.SMALL_GRADIENT, Phase.SMALL_DECREASE, Phase.PRECISION)
ERRORS = (Phase.NOT_FINITE, Phase.RANDOM, Phase.NEW_DATA)
MESSAGES = {
    Phase.SMALL_GRADIENT: "Converged: the gradient is below `gradient_tolerance`.",
    Phase.SMALL_DECREASE: "Converged: a step has lowered the loss by less than `loss_tolerance`.",
    Phase.PRECISION: (
        "Converged: a further step would be lost in rounding. For a lower loss, use float64, or "
        "give the inputs and variables similar scales."
    ),
    Phase.STUCK: (
        "The line search found no lower loss along the gradient. The loss may have a kink here, as "
        "ReLU and absolute values give, rounding may hide the decrease, or the gradient may not be "
        "that of the loss."
    ),
    Phase.NOT_FINITE: "The loss or its gradient is NaN or infinite at the starting weights.",
    Phase.RANDOM: (
        "The loss changes between evaluations at the same weights, but a line search needs one "
        "fixed function. Turn off Dropout and other random operations, and give BatchNormalization "
        "the same batches each time. If you resample points on purpose, do so every few hundred "
        "evaluations, and call `optimizer.restart()` each time."
    ),
    Phase.NEW_DATA: (
        "The data changes between evaluations, but a line search needs one fixed loss. Each epoch, "
        "or each `gradient_accumulation_steps` batches, must hold the same examples. Check for "
        "random augmentation, `steps_per_epoch`, and `drop_remainder` after a shuffle. New data "
        "every few hundred evaluations is fine."
    ),
}


class Result(NamedTuple):
    """What `minimize` has reached.

    Args:
        loss: The loss at the best point, which the variables hold.
        evaluations: The evaluations of the loss and its gradient in this call.
        iterations: The steps that the line search has accepted in this call.
        converged: Whether it has stopped at a minimum, as far as the tolerances or the precision
            can tell.
        message: Why it has stopped.
    """

    loss: float
    evaluations: int
    iterations: int
    converged: bool
    message: str
