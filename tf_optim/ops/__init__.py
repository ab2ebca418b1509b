"""In-place updates of variables and state that you own, with the rules of MindSpore's and Caffe2's
ops.

Each function takes `var`, its state and `grad`, and then settings by keyword. It runs the same rule
as the optimizer class. The variables are float16, bfloat16, float32 or float64, all of one type and
shape; 16-bit ones are computed in float32.

`grad` may be `tf.IndexedSlices`. Repeated rows are then summed, and only the listed rows change,
except in `apply_adam` without `lazy=True`. A setting is a number, or a tensor of shape `()` or
`(1,)`. Shapes and types are checked before anything is written; the ranges of settings are not.
"""

from tf_optim.ops.adaptive import (
    apply_adadelta,
    apply_adagrad,
    apply_adam,
    apply_adamax,
    apply_centered_rmsprop,
    apply_ftrl,
    apply_proximal_adagrad,
    apply_rmsprop,
)
from tf_optim.ops.descent import (
    apply_add_sign,
    apply_gradient_descent,
    apply_momentum,
    apply_momentum_sgd,
    apply_power_sign,
    apply_proximal_gradient_descent,
    apply_sgd,
)

__all__ = [
    "apply_adadelta",
    "apply_adagrad",
    "apply_adam",
    "apply_adamax",
    "apply_add_sign",
    "apply_centered_rmsprop",
    "apply_ftrl",
    "apply_gradient_descent",
    "apply_momentum",
    "apply_momentum_sgd",
    "apply_power_sign",
    "apply_proximal_adagrad",
    "apply_proximal_gradient_descent",
    "apply_rmsprop",
    "apply_sgd",
]
