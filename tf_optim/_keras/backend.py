"""Refuses Keras backends other than TensorFlow."""

import os
import sys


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
