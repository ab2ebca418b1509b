"""A model that only holds weights, and every route by which its run can be saved and resumed."""

import copy
import functools
import pickle

import keras
import numpy as np
import tensorflow as tf
from helpers import make_variables

NAMES = {"table": "embeddings", "dense": "kernel", "shift": "bias"}
CHECKPOINT_OPTIONS = {
    "checkpoint": {},
    "async_checkpoint": {"enable_async": True},
    "sharded_checkpoint": {
        "experimental_sharding_callback": tf.train.experimental.MaxShardSizePolicy(64)
    },
}
ROUTES = (
    "keras",
    "weights",
    "built_weights",
    *CHECKPOINT_OPTIONS,
    "pickle",
    "list",
    "plain_list",
    "state_tree",
)


def shapes(width=3):
    return {"table": (6, width), "dense": (6, width), "shift": (width,)}


@keras.saving.register_keras_serializable("tests")
class Holder(keras.Model):
    def __init__(
        self, weight_type="float32", frozen=(), name="holder", width=3, sizes=None, **kwargs
    ):
        super().__init__(name=name, **kwargs)
        self.weight_type, self.width, self.parts = (
            weight_type,
            width,
            [keras.Layer(name=part) for part in NAMES],
        )
        self.sizes = sizes or shapes(width)
        for i, layer in enumerate(self.parts):
            with keras.name_scope(layer.name):
                layer.add_weight(
                    shape=tuple(self.sizes[layer.name]), dtype=weight_type, name=NAMES[layer.name]
                )
            layer.built, layer.trainable = True, i not in frozen
        self.built = True

    def call(self, x):
        return x

    def get_config(self):
        frozen = [i for i, x in enumerate(self.parts) if not x.trainable]
        sizes = {name: list(shape) for name, shape in self.sizes.items()}
        return {
            "weight_type": self.weight_type,
            "frozen": frozen,
            "width": self.width,
            "sizes": sizes,
        }

    @property
    def held(self):
        """In one order, frozen or not."""
        return [layer.weights[0] for layer in self.parts]


@keras.saving.register_keras_serializable("tests")
class Trainee(Holder):
    """A holder for `fit`.

    An example is three ids and a number, which give the gradients whatever the weights are.
    """

    def call(self, x):
        table, *others = self.held
        parts = [
            tf.gather(table.value, tf.cast(x[0, :3], "int32")),
            *(variable.value for variable in others),
        ]
        total = 0.0
        for part in parts:
            factors = tf.reshape(
                tf.sin(x[0, 3] * tf.range(1.0, 1 + part.shape.num_elements())), part.shape
            )
            total += tf.reduce_sum(tf.cast(part, "float32") * factors)
        return tf.reshape(total - tf.stop_gradient(total), (1, 1))


def holder(optimizer, kind=Holder, **options):
    model = kind(**options)
    for variable, value in zip(model.held, make_variables(model.sizes), strict=True):
        variable.assign(tf.cast(value, variable.dtype))
    model.compile(optimizer=optimizer, loss="mse")
    return model


def first_step_names(optimizer):
    names = [
        v.name.removesuffix("_first_step")
        for v in optimizer.variables
        if v.name.endswith("_first_step")
    ]
    return [name.removesuffix("_in_int8") for name in names]


def resumed(model, new_optimizer, route, folder):
    """A new model and optimizer that have what `model` has saved.

    `new_optimizer` creates one like its own.
    """
    if route == "keras":
        model.save(folder / "m.keras")
        return keras.saving.load_model(folder / "m.keras")
    source = model.optimizer
    new = type(model)(**model.get_config())
    if route in (
        "built_weights",
        "state_tree",
    ):
        # A config knows that a group's pattern may match frozen layers only.
        new_optimizer = functools.partial(type(source).from_config, source.get_config())
    new.compile(
        optimizer=pickle.loads(pickle.dumps(source)) if route == "pickle" else new_optimizer(),
        loss="mse",
    )
    if route in ("built_weights", "state_tree"):
        new.optimizer.build(new.trainable_variables)
    if route.endswith("weights"):
        model.save_weights(folder / "m.weights.h5")
        new.load_weights(folder / "m.weights.h5")
    elif route in CHECKPOINT_OPTIONS:
        checkpoint = tf.train.Checkpoint(weights=[v.value for v in model.held], optimizer=source)
        path = checkpoint.write(
            str(folder / "c"), tf.train.CheckpointOptions(**CHECKPOINT_OPTIONS[route])
        )
        checkpoint.sync()
        tf.train.Checkpoint(weights=[v.value for v in new.held], optimizer=new.optimizer).read(
            path
        ).expect_partial()
    elif route == "state_tree":
        new.set_state_tree(model.get_state_tree("numpy_array"))
    else:
        for variable, value in zip(new.held, model.held, strict=True):
            variable.assign(value)
    if route == "list":
        new.optimizer.set_weights(copy.deepcopy(source.get_weights()))
    if route == "plain_list":
        by_name = {v.path.replace("/", "_"): v for v in new.held}
        new.optimizer.build([by_name[name] for name in first_step_names(source)])
        new.optimizer.set_weights([np.array(x) for x in source.get_weights()])
    return new
