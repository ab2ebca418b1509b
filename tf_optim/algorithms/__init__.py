"""One file for each family: its pure rule, and the class that names its state and settings.

A rule's formula is in the docstring of its class. tests/test_docstrings.py runs that formula against the rule.
"""

from .adabelief import AdaBelief
from .adadelta import Adadelta
from .adafactor import Adafactor
from .adagrad import Adagrad, RowWiseAdagrad
from .adam import Adam, AdamW, LazyAdam, RowWiseAdam
from .adamax import Adamax
from .adan import Adan
from .ademamix import AdEMAMix
from .ftrl import Ftrl
from .layerwise import Lamb, Lars
from .lion import Lion
from .muon import Muon
from .nadam import Nadam
from .prodigy import Prodigy
from .proximal import ProximalAdagrad, ProximalGradientDescent
from .radam import RAdam
from .rmsprop import RMSprop
from .schedule_free import ScheduleFreeAdamW
from .sgd import SGD, Momentum
from .sign import AddSign, PowerSign
from .soap import Soap
from .yogi import Yogi

__all__ = [
    "SGD",
    "AdEMAMix",
    "AdaBelief",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Adan",
    "AddSign",
    "Ftrl",
    "Lamb",
    "Lars",
    "LazyAdam",
    "Lion",
    "Momentum",
    "Muon",
    "Nadam",
    "PowerSign",
    "Prodigy",
    "ProximalAdagrad",
    "ProximalGradientDescent",
    "RAdam",
    "RMSprop",
    "RowWiseAdagrad",
    "RowWiseAdam",
    "ScheduleFreeAdamW",
    "Soap",
    "Yogi",
]
