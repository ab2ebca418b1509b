"""The depths of `keras.applications`, against timm's for the same networks."""

import json
import re

import keras
import pytest
from helpers import TESTS
from keras import layers

import tf_optim

TIMM = {
    name: count
    for name, (_, count) in json.loads((TESTS / "data/timm_depths.json").read_text())[
        "depths"
    ].items()
}
ONE_OF_EACH = (
    "ResNet50",
    "ResNet50V2",
    "MobileNetV2",
    "MobileNetV3Small",
    "EfficientNetB0",
    "EfficientNetV2B0",
)
ONE_OF_EACH += ("ConvNeXtTiny",)
OTHER_FAMILIES = (
    "MobileNet",
    "DenseNet121",
    "InceptionV3",
    "InceptionResNetV2",
    "Xception",
    "VGG16",
    "NASNetMobile",
)
NOT_AS_IN_TIMM = OTHER_FAMILIES[2:]  # timm joins some plain convolutions of these by their names
# Their first block is one plain convolution between the stem and a residual block, which is how a
# deep stem looks.
ONE_FEWER = ("EfficientNetV2B1", "EfficientNetV2B2", "EfficientNetV2B3")
BLOCK_IN_NAME = (
    r"conv\d_block\d+|block\d[a-z]+(?=_)|block_\d+|stage_\d_block_\d+|expanded_conv(_\d+)?"
)
NORMS = (layers.BatchNormalization, layers.LayerNormalization)


def application(name, **options):
    return getattr(keras.applications, name)(
        weights=None, input_shape=(75, 75, 3), classes=3, **options
    )


def plan_of(model):
    return tf_optim.create_optimizer(model, lr=1, layer_decay=0.75, layer_decay_min_scale=0).plan()


def depths_by_layer(model, plan):
    depths = {id(v): line["depth"] for v, line in zip(model.trainable_variables, plan, strict=True)}
    return {
        layer: {depths[id(v)] for v in layer.trainable_weights}
        for layer in model.layers
        if layer.trainable_weights
    }


def marked(name):
    marks = (
        []
        if name in ONE_OF_EACH
        else [pytest.mark.full if name in OTHER_FAMILIES else pytest.mark.slow]
    )
    return pytest.param(name, marks=marks)


@pytest.mark.grid
@pytest.mark.parametrize("name", [marked(name) for name in (*TIMM, "NASNetMobile")])
def test_depths_are_timm_s(name):
    model = application(name)
    plan = plan_of(model)
    depths, count = depths_by_layer(model, plan), len({line["depth"] for line in plan})
    assert abs(count + (name in ONE_FEWER) - TIMM.get(name, count)) <= 2 * (name in NOT_AS_IN_TIMM)
    assert min(line["lr_scale"] for line in plan) == pytest.approx(0.75 ** (count - 1))
    assert [(line["kind"], line["learning_rate"]) for line in plan[-2:]] == [
        ("head", 1),
        ("bias", 1),
    ]

    producers = {id(layer.output): layer for layer in depths}
    pairs = [
        (x, producers[id(x.input)])
        for x in depths
        if isinstance(x, NORMS) and id(x.input) in producers
    ]
    assert pairs or name == "VGG16"
    assert [norm.name for norm, layer in pairs if depths[norm] != depths[layer]] == []

    blocks = {}
    for layer in depths if name not in OTHER_FAMILIES else ():
        if found := re.search(BLOCK_IN_NAME, layer.name):
            blocks.setdefault(found.group(), set()).update(depths[layer])
    assert [block for block, found in blocks.items() if len(found) > 1] == []


@pytest.mark.full
@pytest.mark.parametrize(
    "name", ["MobileNetV3Small", pytest.param("ResNet50V2", marks=pytest.mark.full)]
)
def test_automatic_names_give_the_same(name):
    model = application(name)
    clone = keras.models.clone_model(
        model, clone_function=lambda x: type(x).from_config({**x.get_config(), "name": None})
    )
    assert "conv2d" in clone.trainable_variables[0].path
    read = [[(line["depth"], line["kind"]) for line in plan_of(each)] for each in (model, clone)]
    assert read[0] == read[1]


def test_a_backbone_inside_a_new_model_keeps_its_depths():
    backbone = application("MobileNetV3Small", include_top=False, pooling="avg")
    alone = plan_of(backbone)
    assert "head" not in {line["kind"] for line in alone}
    model = keras.Sequential(
        [keras.Input((75, 75, 3)), layers.RandomFlip(), backbone, layers.Dense(3)]
    )
    assert [line["depth"] for line in plan_of(model)] == [
        *(line["depth"] + 1 for line in alone),
        0,
        0,
    ]
