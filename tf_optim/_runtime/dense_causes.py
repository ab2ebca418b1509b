"""Says why a table that should cost only the rows in the batch costs all of them."""

from __future__ import annotations

import glob

from tf_optim._keras_versions import keras_of
from tf_optim._runtime.sparse import Gradient, Masked, Rows
from tf_optim._state.optimizer_state import OptimizerState
from tf_optim._state.parameter import Parameter
from tf_optim._structure.variables import regularizer_of


def warn_if_all_rows_are_touched(
    state: OptimizerState, parameter: Parameter, gradient: Gradient
) -> None:
    """Warns once of each cause, for a variable with `lazy` or `catch_up`."""
    info = parameter.info
    wants_to_catch_up = parameter.options.settings["catch_up"]
    causes = [f"of {cause}" for cause in parameter.config.touches_all_rows]
    if parameter.config.average and not wants_to_catch_up:
        causes.append(
            "of its weight average. Use `catch_up=True`, or give it a group with `use_ema` False"
        )
    if parameter.constraint:
        causes.append("of its constraint")
    if not isinstance(gradient, Rows | Masked):
        if not info.is_embedding or info.is_position:
            return
        causes.append(_why_dense(parameter))
    elif wants_to_catch_up and not info.may_be_table:
        causes.append("it has the name of a layer's dense weight. Give it another name")
    mode = "has `catch_up`" if wants_to_catch_up else "is lazy"
    for cause in causes:
        state.warn_once(f"{info.path} {mode}, but every step touches all its rows because {cause}.")


def _why_dense(parameter: Parameter) -> str:
    regularizer = regularizer_of(parameter.variable)
    classes = keras_of(regularizer).regularizers
    is_l2 = type(regularizer) in (classes.L2, classes.L1L2)
    if not is_l2 or getattr(regularizer, "l1", None) or not regularizer.l2:
        return (
            "its gradient is dense (as from a regularizer, from output weights tied to it, from "
            "LoRA, or from a lookup in a `tf.while_loop`)"
        )

    # The gradient of c·w² is 2c·w.
    group = {
        "params": glob.escape(parameter.info.path),
        "weight_decay": 2 * float(regularizer.l2),
        "weight_decay_mode": "l2",
        "lazy": True,
        "catch_up": False,
    }
    return (
        f"its gradient is dense, from its regularizer L2({float(regularizer.l2):g}). Remove that, "
        f"and pass `groups=[{group}]`, which gives the rows in the batch the same penalty"
    )
