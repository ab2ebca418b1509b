"""Classes as a user of release 0.1.0 wrote them, and runs that this release saved with them.

As a script: `users_classes.py FOLDER` resumes each run. It needs a process of its own, since one
class hides `Lion`.
"""

import dataclasses
import sys
import warnings
from pathlib import Path

import saved_runs
from helpers import assert_close, compiled

import tf_optim
from tf_optim.arguments import DECAY
from tf_optim.registry import register
from tf_optim.rule import Rule, keeps


def heavy_ball(w, g, s, h):
    momentum = h.beta_1.rate * s["momentum"] + g
    return w - h.lr * momentum, {"momentum": momentum}


@register("newer")
class OtherAdam(tf_optim.Adam):
    rule = dataclasses.replace(tf_optim.Adam.rule, update=heavy_ball)


@register("newer")
class SameAdam(tf_optim.Adam):
    pass


@register("newer")
class HeavyBall(tf_optim.Optimizer):
    rule, ranges = Rule(heavy_ball, keeps("momentum")), {"beta_1": DECAY}

    def __init__(self, learning_rate=0.01, beta_1=0.9, **kwargs):
        super().__init__(learning_rate, beta_1=beta_1, **kwargs)


@register("newer")
class Lion(HeavyBall):
    pass


CLASSES = (OtherAdam, SameAdam, HeavyBall, Lion)


def new_model(cls):
    return compiled(saved_runs.new_net(), cls(0.05))


if __name__ == "__main__":
    warnings.simplefilter("error", UserWarning)
    for cls in CLASSES:
        for route in saved_runs.ROUTES:
            folder = Path(sys.argv[1]) / cls.__name__
            model = saved_runs.read(new_model(cls), folder, route)
            assert type(model.optimizer) is cls, (route, type(model.optimizer))
            assert_close(saved_runs.ending(model), saved_runs.expected_ending(folder))
            print("resumed", cls.__name__, route)
