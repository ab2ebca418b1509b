"""Finds out what a device can do by trying it: a plug-in's name does not tell, nor does CUDA say
what it lacks.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_optim._utils.mode import Mode
from tf_optim._utils.scopes import detached

HOST = "CPU:0"
FIRST_WITH_TF32 = (8, 0)  # the compute capability of Ampere
_CALLS = ("PartitionedCall", "If", "While")  # also their stateful and stateless kinds


def _kind(device: str) -> str:
    return str(tf.DeviceSpec.from_string(device).device_type)


def _succeeds(device: str, attempt: Callable[[], Any]) -> bool:
    def run() -> bool:
        try:
            with tf.device(device):
                return bool(attempt())
        except tf.errors.OpError:
            return False

    return detached(run)


@functools.cache
def is_cpu(device: str) -> bool:
    return _kind(device) == "CPU" if device else not tf.config.list_logical_devices("GPU")


@functools.cache
def has_xla(device: str) -> bool:
    """Returns whether XLA works on a device.

    The variable keeps the attempt on the device, and on a GPU the power needs CUDA's libdevice.
    """

    def attempt() -> tf.Tensor:
        x = tf.Variable(2.0, name="optimizer_state")
        return tf.function(lambda: x**x, jit_compile=True, autograph=False)() > 0

    return _succeeds(device, attempt)


@functools.cache
def has_float64(device: str) -> bool:
    """Returns whether a device computes in float64.

    TensorFlow runs an operation on the host if it has no kernel for it.
    """
    return is_cpu(device) or _succeeds(
        device, lambda: not is_cpu(tf.sqrt(tf.ones([2], tf.float64)).device)
    )


def has_tf32(device: str) -> bool:
    """Returns whether matrix products lose the low bits of float32.

    A program can turn that on and off. On NVIDIA's GPUs a trial does not tell, since
    `NVIDIA_TF32_OVERRIDE=0` reaches cuBLAS but not the kernels that XLA writes.
    """
    if _kind(device) == "GPU" and tf.config.experimental.tensor_float_32_execution_enabled():
        details = map(
            tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU")
        )
        if any(gpu.get("compute_capability", (0, 0)) >= FIRST_WITH_TF32 for gpu in details):
            return True

    def attempt() -> tf.Tensor:
        x = tf.fill([128, 128], 1 + 2.0**-16)
        return tf.reduce_any(tf.not_equal(tf.matmul(x, tf.eye(128)), x))

    return _succeeds(device, attempt)


def is_deterministic() -> bool:
    """Returns whether op determinism is on.

    TensorFlow has no public getter. But it then refuses this call before it reads the argument.
    """
    try:
        tf.random.Generator.from_non_deterministic_state(alg="none")
    except (RuntimeError, ValueError) as error:
        return isinstance(error, RuntimeError)
    return False


@functools.cache
def _check_square_root(device: str) -> None:
    """Raises if CUDA lacks the file without which even TensorFlow's plain operations fail."""
    if not _succeeds(device, lambda: tf.sqrt(tf.ones([])) > 0):
        raise RuntimeError(
            f"TensorFlow cannot take a square root on {device}, which usually means that it does "
            "not find CUDA's libdevice. Install it with `pip install 'tensorflow[and-cuda]'`, or "
            "set XLA_FLAGS=--xla_gpu_cuda_data_dir=<the folder that holds nvvm/libdevice>."
        )


def cpu_threads() -> tuple[int, int]:
    """Returns how many operations of a graph TensorFlow runs at once, and how many threads can
    share one operation.
    """
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )

    def threads(setting: int, variable: str) -> int:
        text = os.environ.get(variable, "")
        return max(1, min(cores, setting or (int(text) if text.isdigit() else 0) or cores))

    return (
        threads(tf.config.threading.get_inter_op_parallelism_threads(), "TF_NUM_INTEROP_THREADS"),
        threads(tf.config.threading.get_intra_op_parallelism_threads(), "TF_NUM_INTRAOP_THREADS"),
    )


def for_float64(device: str) -> str:
    """Returns where to keep the float64 variables that serve a variable on `device`."""
    return device if has_float64(device) else HOST


def mode_of(jit_compile: bool | str, device: str) -> Mode:
    """Returns how kernels run on a device.

    It leaves `tf32` unset, which takes a matrix product to find.
    """
    mode = Mode("python", cpu=is_cpu(device), float64=has_float64(device))
    if not mode.cpu:
        mode = mode._replace(deterministic=is_deterministic())
    if jit_compile and has_xla(device):
        return mode._replace(runs_as="xla")
    if not mode.cpu:
        _check_square_root(device)
    if not jit_compile:
        return mode
    if jit_compile is True:
        raise ValueError(
            f'`jit_compile=True`, but XLA does not work on {device}. Leave it at "auto" to run '
            "without XLA there."
        )
    return mode._replace(runs_as="graph")


def _on_host_if_float64(operation: tf.Operation) -> str:
    wide = any(x.dtype == tf.float64 for x in (*operation.inputs, *operation.outputs))
    return (
        f"/device:{HOST}" if wide and not operation.type.endswith(_CALLS) else str(operation.device)
    )


def float64_on_host(needed: bool) -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which a trace puts its float64 operations on the host.

    Eager ones get there by TensorFlow's soft placement.
    """
    if not needed or tf.executing_eagerly():
        return contextlib.nullcontext()
    placing: contextlib.AbstractContextManager[Any] = tf.compat.v1.get_default_graph().device(
        _on_host_if_float64
    )
    return placing


@functools.cache
def scatters_bfloat16() -> bool:
    """Returns whether XLA's CPU compiler writes rows of that type in place.

    TensorFlow 2.18's converts the table to float32.
    """

    def attempt() -> bool:
        put = tf.function(
            lambda x, ids, rows: tf.tensor_scatter_nd_update(x, ids, rows),
            jit_compile=True,
            autograph=False,
        )
        table = tf.zeros((5, 3), tf.bfloat16)
        ids = tf.constant([[0], [1]])
        return "f32[5,3]" not in put.experimental_get_compiler_ir(table, ids, table[:2])(
            "optimized_hlo"
        )

    return _succeeds(HOST, attempt)
