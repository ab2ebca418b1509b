"""Runs of L-BFGS and BFGS that are saved halfway through every container.

As a script, `quasi_newton_runs.py FOLDER` saves them. It refuses an existing folder.
"""

import sys
from pathlib import Path

import numpy as np
import saved_runs
from helpers import compiled, fit, small_model

import tf_optim

KINDS = {
    "LBFGS": lambda: tf_optim.LBFGS(history_size=3),
    "BFGS": lambda: tf_optim.BFGS(self_scaled=True),
}


def new_model(kind):
    return compiled(small_model(("first", "second", "head"), "net"), KINDS[kind]())


def ending(model):
    fit(model, 4)
    return model.get_weights()


if __name__ == "__main__":
    for kind in KINDS:
        folder = Path(sys.argv[1], kind)
        model = new_model(kind)
        fit(model, 8)
        saved_runs.write(model, folder)
        np.savez(folder / "ending.npz", *ending(model))
