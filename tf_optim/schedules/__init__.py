"""The learning rate schedules that Keras lacks, and `create_schedule`, which makes a schedule by
name.

They work with Keras's optimizers too. A step is one batch, counted from 0, also with gradient
accumulation.
"""

from tf_optim.schedules.by_name import create_schedule
from tf_optim.schedules.classes import Cyclic, OneCycle, RateList, WarmUp, WarmupStableDecay

__all__ = ["Cyclic", "OneCycle", "RateList", "WarmUp", "WarmupStableDecay", "create_schedule"]
