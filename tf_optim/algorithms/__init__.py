"""One file for each family: its pure rule, and the class that names its state and settings.

A rule's formula is in the docstring of its class. tests/docs/test_docstrings.py runs that formula
against the rule.
"""

from tf_optim.algorithms.adabelief import AdaBelief
from tf_optim.algorithms.adadelta import Adadelta
from tf_optim.algorithms.adafactor import Adafactor
from tf_optim.algorithms.adagrad import Adagrad, RowWiseAdagrad
from tf_optim.algorithms.adam import Adam, AdamW, LazyAdam, RowWiseAdam
from tf_optim.algorithms.adamax import Adamax
from tf_optim.algorithms.adan import Adan
from tf_optim.algorithms.ademamix import AdEMAMix
from tf_optim.algorithms.ftrl import Ftrl
from tf_optim.algorithms.layerwise import Lamb, Lars
from tf_optim.algorithms.lion import Lion
from tf_optim.algorithms.muon import Muon
from tf_optim.algorithms.nadam import Nadam
from tf_optim.algorithms.prodigy import Prodigy
from tf_optim.algorithms.proximal import ProximalAdagrad, ProximalGradientDescent
from tf_optim.algorithms.radam import RAdam
from tf_optim.algorithms.rmsprop import RMSprop
from tf_optim.algorithms.schedule_free import ScheduleFreeAdamW
from tf_optim.algorithms.sgd import SGD, Momentum
from tf_optim.algorithms.sign import AddSign, PowerSign
from tf_optim.algorithms.soap import Soap
from tf_optim.algorithms.yogi import Yogi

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
