"""The base of our callbacks, which both versions of Keras can run."""

from __future__ import annotations

from typing import Any

import keras

Logs = dict[str, Any] | None


class Callback(keras.callbacks.Callback):
    """Keras 3's callback, with the answers to what Keras 2 asks of its own."""

    # Otherwise Keras 2 waits for each batch's logs.
    _supports_tf_logs = True

    def _implements_train_batch_hooks(self) -> bool:
        return True

    def _implements_test_batch_hooks(self) -> bool:
        return False

    def _implements_predict_batch_hooks(self) -> bool:
        return False
