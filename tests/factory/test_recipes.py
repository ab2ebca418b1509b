"""`create_optimizer(model, **recipe)`, with a recipe from a JSON or YAML file."""

import json

import keras
import numpy as np
import pytest
import yaml
from helpers import assert_same, compiled, fit, small_model

import tf_optim

RECIPE = """
opt: AdamW
lr: {name: cosine_decay, lr: 3e-2, min_lr: 1e-5, steps_per_epoch: 4,
  num_epochs: 2, warmup_epochs: 1, decay_epochs: 1}
weight_decay: 5e-2
betas: [8e-1, 0.95]
eps: 1e-6
global_clipnorm: 1e0
layer_decay: 9e-1
no_weight_decay: ["1e3"]
groups:
  - {name: 1e2, params: head, optimizer: lion, lr: 1e-3, betas: [0.5, 6e-1], weight_decay: 1e-1}
  - {params: 1e3, beta_2: {class_name: CosineDecay,
     config: {initial_learning_rate: 9e-1, decay_steps: 8, alpha: 5e-1}}}
"""


def by_hand(model):
    rate = tf_optim.schedules.create_schedule(
        "cosine_decay",
        lr=0.03,
        min_lr=1e-5,
        steps_per_epoch=4,
        num_epochs=2,
        warmup_epochs=1,
        decay_epochs=1,
    )
    groups = [
        {
            "params": "head",
            "optimizer": tf_optim.Lion,
            "lr": 1e-3,
            "beta_1": 0.5,
            "beta_2": 0.6,
            "weight_decay": 0.1,
        },
        {"params": "1e3", "beta_2": keras.optimizers.schedules.CosineDecay(0.9, 8, 0.5)},
    ]
    options = {
        "beta_1": 0.8,
        "beta_2": 0.95,
        "eps": 1e-6,
        "global_clipnorm": 1.0,
        "layer_decay": 0.9,
    }
    return tf_optim.create_optimizer(
        model, "adamw", rate, 0.05, no_weight_decay="1e3", groups=groups, **options
    )


def test_a_recipe_trains_as_the_same_call_in_python_does_and_is_saved(tmp_path):
    recipe = yaml.safe_load(RECIPE)
    before = json.dumps(recipe)
    assert recipe["weight_decay"] == "5e-2"
    models = [small_model((None, "1e3", "head")) for _ in range(2)]
    fit(compiled(models[0], by_hand(models[0])), 2)
    fit(compiled(models[1], tf_optim.create_optimizer(models[1], **recipe)))
    models[1].save(tmp_path / "model.keras")
    fit(loaded := keras.saving.load_model(tmp_path / "model.keras"))
    assert_same(loaded.get_weights(), models[0].get_weights())
    assert json.dumps(recipe) == before
    assert loaded.optimizer.plan()[-1]["group"] == "1e2"


@pytest.mark.parametrize(
    ("text", "rates"),
    [
        ("lr: 1e-3", [1e-3, 1e-3]),
        ("lr: [1e-3, 2E-3]", [1e-3, 2e-3]),
        (
            "lr: {class_name: CosineDecay, config: {initial_learning_rate: 1e-1, decay_steps: 2}}",
            [0.1, 0.05],
        ),
        ("lr: {name: constant, lr: 2e-1, steps_per_epoch: 1}", [0.2, 0.2]),
        ("lr: 1\nbetas:\ngroups:\neps:\nweight_decay:", [1, 1]),
    ],
)
def test_forms_of_the_learning_rate(text, rates):
    model = small_model()
    optimizer, got = tf_optim.create_optimizer(model, **yaml.safe_load(text)), []
    for _ in rates:
        got.append(float(optimizer.learning_rate))
        optimizer.apply([np.zeros(v.shape, "float32") for v in model.trainable_variables])
    assert got == pytest.approx(rates)


def test_three_betas_and_a_scheduled_momentum():
    model = small_model()
    optimizer = tf_optim.create_optimizer(model, "adan", betas=(0.5, 0.6, 0.7))
    assert (optimizer.beta_1, optimizer.beta_2, optimizer.beta_3) == (0.5, 0.6, 0.7)
    optimizer = tf_optim.create_optimizer(
        model, "sgd", momentum={"name": "constant", "lr": 0.8, "steps_per_epoch": 1}
    )
    assert float(optimizer.momentum) == pytest.approx(0.8)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("lr: fast", "`lr` must be.*string"),
        ("lr: {lr: 0.1}", "needs a `name`"),
        ("lr: {name: cosin_decay, lr: 0.1}", "schedule for `lr`.*cosine_decay"),
        ("betas: (0.9, 0.99)", "square brackets"),
        ("betas: 0.9", "list of 2"),
        ("betas: [0.9, 0.9, 0.9]", "list of 2"),
        ("betas: [0.9, 0.99]\nbeta_2: 0.9", "`betas` or `beta_2`"),
        ("opt: sgd\nbetas: [0.9, 0.99]", "no meaning for Momentum"),
        ("weight_decy: 0.1", "Did you mean 'weight_decay'"),
        ("layer_decy: 0.5", "Did you mean 'layer_decay'"),
        ("groups: {params: head}", "list of dicts"),
        ("groups: [{params: dense*, lr: None}]", "group.*`lr` must be.*string"),
    ],
)
def test_mistakes_are_named(text, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        tf_optim.create_optimizer(small_model(), **yaml.safe_load(text))


def test_a_class_says_why_it_got_a_string():
    for name in ("learning_rate", "weight_decay", "epsilon"):
        with pytest.raises(TypeError, match="YAML"):
            tf_optim.AdamW(**yaml.safe_load(f"{name}: 1e-3"))
