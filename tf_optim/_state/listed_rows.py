"""The rows that an accumulation has listed: as a mask, which is saved, and as ids, which spare a
step the scan.
"""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf

from tf_optim._state.variables import common_name, new_variable, valid_name
from tf_optim._utils.scopes import Strategy, local_copies, scope
from tf_optim.rule import Tensor

LISTED = "listed_rows"
ID_BYTES = tf.int64.size  # for each row, beside the mask


class ListedRows(keras.Variable):
    """A mask that is positive for each listed row.

    The first `count` of `ids` are those rows. Whatever restores the mask rebuilds them.
    """

    def __init__(self, name: str, rows: int, strategy: Strategy) -> None:
        with common_name():
            super().__init__(
                "zeros", (rows,), "float32", trainable=False, autocast=False, name=valid_name(name)
            )
        self.strategy = strategy
        self.ids = new_variable(f"{name}_ids", (rows,), tf.int64, 0).value
        self.count = new_variable(f"{name}_count", (), tf.int64, 0).value

    def assign(self, value: Any) -> Any:
        value = super().assign(value)
        self.find_ids(tf.convert_to_tensor(value))
        return value

    def _restore_from_tensors(self, restored: dict[str, tf.Tensor]) -> Any:
        (mask,) = restored.values()
        self.find_ids(mask)
        return super()._restore_from_tensors(restored)

    def find_ids(self, mask: Tensor) -> None:
        """Sets `ids` and `count` from a mask.

        Each replica gets a share of a restored sum, so each lists all of its rows.
        """
        ids = tf.where(mask > 0)[:, 0]
        count = tf.size(ids, tf.int64)
        padded = tf.pad(ids, [[0, self.shape[0] - count]])
        for variable, value in ((self.ids, padded), (self.count, count)):
            for copy in local_copies(variable, self.strategy):
                with scope(None, copy.device):
                    copy.assign(value)
