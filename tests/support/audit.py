"""Reads a traced step for what it would do on a GPU: which kernels it lacks, and where the host
would wait.
"""

import contextlib
import functools
from typing import NamedTuple
from unittest import mock

import keras
import tensorflow as tf
from helpers import make_variables
from tensorflow.python.framework import kernels

import tf_optim
from tf_optim._utils import devices

CALLS = ("PartitionedCall", "StatefulPartitionedCall")
# The host knows their results without asking the device.
ON_HOST = (
    "Const",
    "Shape",
    "ShapeN",
    "Size",
    "Rank",
)
DATA_DECIDES_SHAPE = (
    "Where",
    "Unique",
    "UniqueV2",
    "UniqueWithCounts",
    "DynamicPartition",
    "ListDiff",
)
RARE_KERNELS = {"refresh", "catch_up_all_rows"}


@contextlib.contextmanager
def as_on_a_gpu():
    """Inside, new optimizers take the paths that are meant for GPUs, and `compile` has the default
    that it has there: XLA compiles the whole step, unless there is a strategy.
    """
    list_devices = tf.config.list_physical_devices
    resolve = keras.Model._resolve_auto_jit_compile

    def resolve_with_a_gpu(model):
        gpu = tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")
        with mock.patch.object(
            tf.config, "list_physical_devices", return_value=[*list_devices(), gpu]
        ):
            return resolve(model)

    with (
        mock.patch.multiple(
            devices, is_cpu=lambda _: False, has_float64=lambda _: True, has_tf32=lambda _: True
        ),
        mock.patch.object(keras.Model, "_resolve_auto_jit_compile", resolve_with_a_gpu),
    ):
        yield


@contextlib.contextmanager
def as_with_determinism():
    """Inside, new optimizers on a GPU take the paths for `enable_op_determinism`."""
    with mock.patch.object(devices, "is_deterministic", return_value=True):
        yield


class Case(NamedTuple):
    name: str
    options: dict = {}
    dtype: str = "float32"
    loss_scale: bool = False
    # At most, on one device and on two replicas; docs/architecture.md states these.
    waits: tuple = (
        0,
        1,
    )
    width: int = 3

    def __str__(self):
        extras = [
            *self.options,
            *[self.dtype] * (self.dtype != "float32"),
            *["loss_scale"] * self.loss_scale,
        ]
        return "-".join([self.name, *extras])

    def build(self, layers):
        """The optimizer, and a kernel, a bias and a table for each layer."""
        kinds = {"kernel": (6, self.width), "bias": (self.width,), "embeddings": (6, self.width)}
        shapes = {
            f"layer_{i}/{kind}": shape for i in range(layers) for kind, shape in kinds.items()
        }
        optimizer, variables = (
            getattr(tf_optim, self.name)(**self.options),
            make_variables(shapes, self.dtype),
        )
        optimizer = tf_optim.LossScaleOptimizer(optimizer) if self.loss_scale else optimizer
        optimizer.build(variables)
        return optimizer, variables


ALGORITHMS = [
    Case(name, waits=(1, 3) if name == "Soap" else (0, 1)) for name in tf_optim.list_optimizers()
]
OPTIONS = [
    Case("AdamW", {"lazy": True}),
    Case("AdamW", {"catch_up": True}),
    Case(
        "AdamW",
        {"global_clipnorm": 1.0, "use_ema": True, "cautious": True, "grad_centralization": True},
    ),
    Case(
        "AdamW", {"clipnorm": 1.0, "adaptive_clip": 0.1, "swa_start": 2, "state_dtype": "bfloat16"}
    ),
    Case(
        "AdamW",
        {
            "lookahead_steps": 5,
            "learning_rate": tf_optim.schedules.create_schedule("cosine_decay", total_steps=9),
        },
    ),
    Case("AdamW", {"groups": [{"params": "*/kernel", "optimizer": "Muon"}]}),
    Case("AdamW", dtype="bfloat16"),
    Case("AdamW", {"state_dtype": "int8"}, "bfloat16", width=70),
    Case("AdamW", {"state_dtype": "int8", "catch_up": True}, width=70),
    Case("AdamW", {"skip_nonfinite": True}, waits=(1, 1)),
    Case("AdamW", {"lazy": True}, "float16", loss_scale=True, waits=(1, 1)),
    Case("AdamW", {"gradient_accumulation_steps": 2}, waits=(1, 3)),
    Case(
        "AdamW",
        {"catch_up": True, "gradient_accumulation_steps": 2, "skip_nonfinite": True},
        waits=(6, 6),
    ),
]


class Graph:
    """The trace of a `tf.function`, with the functions that it calls."""

    def __init__(self, function, *arguments):
        traced = function.get_concrete_function(*arguments)
        self.main = traced.function_def
        self.functions = {
            each.signature.name: each for each in traced.graph.as_graph_def().library.function
        }

    def _called(self, node):
        return [
            self.functions[x.func.name] for x in node.attr.values() if x.func.name in self.functions
        ]

    def nodes(self, function=None, compiled=False):
        """Each operation, and whether XLA compiles it."""
        function = function or self.main
        compiled = compiled or (
            "_XlaMustCompile" in function.attr and function.attr["_XlaMustCompile"].b
        )
        for node in function.node_def:
            yield node, compiled
            for inner in self._called(node):
                yield from self.nodes(inner, compiled)


class Step(Graph):
    """The trace of one `apply`, for any number of ids."""

    def __init__(self, optimizer, variables):
        specs = [
            (tf.TensorSpec([None, x.shape[1]], x.dtype), tf.TensorSpec([None], tf.int64))
            if x.name == "embeddings"
            else tf.TensorSpec(x.shape, x.dtype)
            for x in variables
        ]

        def apply(grads):
            optimizer.apply(
                [tf.IndexedSlices(*g) if isinstance(g, tuple) else g for g in grads], variables
            )

        run = tf.distribute.get_strategy().run
        super().__init__(tf.function(lambda grads: run(apply, (grads,)), autograph=False), specs)

    def _is_rare(self, branch):
        """Whether it only refreshes preconditioners, brings all rows up to date, or checks for
        endless skips.
        """
        names = {
            x.signature.name
            for node, _ in self.nodes(branch)
            if node.op in CALLS
            for x in self._called(node)
        }
        kinds = {name.partition("tf_optim_")[2].rpartition("_")[0] for name in names}
        fails = any(node.op == "Assert" for node, _ in self.nodes(branch))
        return "update" not in kinds and (fails or bool(kinds & RARE_KERNELS))

    def waits(self):
        """The values from the device that the host needs in an ordinary step, also for XLA's
        branches and loops.
        """
        found = set()
        self._follow(self.main, [x.name for x in self.main.signature.input_arg], "", found)
        return found - {None}

    def _follow(self, function, arguments, path, found):
        """A value is a name, or None if the host knows it.

        Returns those of the function's results.
        """
        known = {
            x.name: [value]
            for x, value in zip(function.signature.input_arg, arguments, strict=True)
        }

        def value(reference):
            name, *rest = reference.split(":")
            return known[name][int(rest[-1]) if len(known[name]) > 1 else 0]

        for node in function.node_def:
            inputs, own = [value(x) for x in node.input if x[0] != "^"], f"{path}/{node.name}"
            known[node.name] = [own if any(inputs) and node.op not in ON_HOST else None]
            if node.op in ("Identity", "Squeeze"):
                known[node.name] = inputs
            elif node.op in CALLS:
                known[node.name] = self._follow(*self._called(node), inputs, own, found)
            elif node.op.endswith(("If", "Case")):
                found.add(inputs[0])
                for branch in (x for x in self._called(node) if not self._is_rare(x)):
                    self._follow(branch, inputs[1:], own, found)
            elif node.op.endswith("While"):
                test, body = (self.functions[node.attr[x].func.name] for x in ("cond", "body"))
                later = self._follow(body, inputs, own, set() if self._is_rare(body) else found)
                state = [a or b for a, b in zip(inputs, later, strict=True)]
                found.add(self._follow(test, state, own, found)[0] and own)
            elif node.op == "Assert" or node.op in DATA_DECIDES_SHAPE:
                found.add(inputs[0])
        return [value(function.ret[x.name]) for x in function.signature.output_arg]

    def without_kernel(self):
        """The operations that lack a kernel for a GPU, or for XLA on a GPU, under which Keras runs
        a whole step.
        """
        return {
            (device, node.op, *(tf.as_dtype(x.type).name for x in node.attr.values() if x.type))
            for node, compiled in self.nodes()
            for device in ["XLA_GPU_JIT"] + ["GPU"] * (not compiled)
            if not _is_message(node)
            and not any(_fits(kernel, node) for kernel in _kernels(node.op, device))
        }


def _is_message(node):
    return node.op == "Const" and node.attr["dtype"].type == tf.string.as_datatype_enum


@functools.cache
def _kernels(op, device):
    """XLA registers its kernels when it is first used, which building an optimizer's step
    has done.
    """
    return [
        x
        for x in kernels.get_registered_kernels_for_op(op).kernel
        if x.device_type in (device, "DEFAULT")
    ]


def _fits(kernel, node):
    def types(name):
        attribute = node.attr.get(name)
        return {attribute.type, *attribute.list.type} - {0} if attribute else set()

    return all(types(x.name) <= set(x.allowed_values.list.type) for x in kernel.constraint)
