"""Says what a slow first step is doing.

Most of that time passes inside TensorFlow, after `apply` has returned from the trace. So a timer
looks whether the step has been counted yet.
"""

from __future__ import annotations

import logging
import threading
import weakref

from tf_optim._runtime import budget
from tf_optim._state.optimizer_state import OptimizerState

PATIENCE = 4.0  # seconds

_logger = logging.getLogger("tf_optim")


def watch_first_step(state: OptimizerState, variables: int) -> None:
    """Logs a warning unless the optimizer takes or skips a step within `PATIENCE`."""
    counters = [state.scalars[name].value for name in ("iteration", "skipped_steps")]
    start = state.scalars.values()
    programs = budget.programs()
    owner = weakref.ref(state)

    def report() -> None:
        if owner() is None or not threading.main_thread().is_alive():
            return
        if [counter.numpy() for counter in counters] != [
            start["iteration"],
            start["skipped_steps"],
        ]:
            return
        kernels = budget.programs() - programs
        compiling = (
            f", and XLA is compiling up to {kernels} of the optimizer's kernels" if kernels else ""
        )
        _logger.warning(
            "tf_optim: TensorFlow is still preparing the first step. It is tracing and optimizing "
            f"the update of {variables} variables{compiling}. Later steps do not wait for this."
        )

    timer = threading.Timer(PATIENCE, report)
    timer.daemon = True
    timer.start()
