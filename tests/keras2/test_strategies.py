"""Each strategy has a process of its own: two in one process can abort TensorFlow."""

from pathlib import Path

import pytest
import tensorflow as tf
from helpers import run_python
from workers import finish_all, started

from tf_optim import keras2

SCRIPT = Path(__file__).with_name("replicas.py")


def test_two_replicas(tmp_path):
    assert "all agree" in run_python(SCRIPT, tmp_path)


def test_two_workers(tmp_path):
    with started(2, SCRIPT, tmp_path) as workers:
        assert all("all agree" in output for output in finish_all(workers))


def test_parameter_servers_are_refused_with_the_reason():
    """This strategy keeps its variables in one place too, and needs no cluster."""
    strategy = tf.distribute.experimental.CentralStorageStrategy(["CPU:0"])
    with strategy.scope(), pytest.raises(ValueError, match="all variables on each replica"):
        keras2.Adam()
