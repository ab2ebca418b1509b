"""Refuses Keras backends other than TensorFlow, and warns where `tf.keras` is Keras 2."""

import os
import sys
import warnings

LEGACY_KERAS = (
    "TF_USE_LEGACY_KERAS is set, so `tf.keras` is Keras 2, whose models cannot be compiled with a tf_optim optimizer. "
    "Build the model with `import keras` (Keras 3), or unset TF_USE_LEGACY_KERAS."
)


def uses_legacy_keras() -> bool:
    return os.environ.get("TF_USE_LEGACY_KERAS") in ("true", "True", "1")  # the values that TensorFlow takes


def _require_tensorflow() -> None:
    backend = os.environ.get("KERAS_BACKEND")
    # A backend that is asked for but not installed would make `import keras` fail less helpfully.
    if "keras" in sys.modules or backend in (None, "", "tensorflow"):
        import keras  # noqa: PLC0415

        backend = keras.config.backend()
    if backend != "tensorflow":
        raise ImportError(
            f"tf_optim needs Keras's TensorFlow backend, but the backend is {backend!r}. "
            "Set KERAS_BACKEND=tensorflow before Keras is imported."
        )


_require_tensorflow()
if uses_legacy_keras():  # no error: Keras 3 models and custom loops still work
    warnings.warn(LEGACY_KERAS, stacklevel=2)
