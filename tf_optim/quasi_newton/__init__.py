"""L-BFGS and BFGS. They work on all weights as one vector, so they have no `Rule`.

`Solver` is a state machine that takes one loss and gradient at a time, and names the next point.
`minimize` and Keras's `fit` both drive it.
"""

from tf_optim.quasi_newton.base import QuasiNewton
from tf_optim.quasi_newton.optimizers import BFGS, LBFGS
from tf_optim.quasi_newton.result import Result

__all__ = ["BFGS", "LBFGS", "QuasiNewton", "Result"]
