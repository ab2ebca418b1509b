"""Recognizes a program in which `tf.keras` is Keras 2."""

import os

LEGACY_KERAS = (
    "TF_USE_LEGACY_KERAS is set, so `tf.keras` is Keras 2, whose models cannot be compiled with a "
    "tf_optim optimizer. Build the model with `import keras` (Keras 3), or unset "
    "TF_USE_LEGACY_KERAS."
)


def uses_legacy_keras() -> bool:
    # The values that TensorFlow takes.
    return os.environ.get("TF_USE_LEGACY_KERAS") in (
        "true",
        "True",
        "1",
    )
