"""`find_learning_rate`: a range test proposes a rate, and short real runs decide."""

from tf_optim.rate_finder.finder import find_learning_rate
from tf_optim.rate_finder.result import RangeTest, Trial

__all__ = ["RangeTest", "Trial", "find_learning_rate"]

# Pickles name the public module, so that the files behind it are free to move.
RangeTest.__module__ = __name__
Trial.__module__ = __name__
