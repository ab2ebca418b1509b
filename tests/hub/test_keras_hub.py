"""Small random KerasHub models, against tables written out from their architectures.

`tox -e hub` runs this.
"""

import re
import warnings

import keras
import numpy as np
import padded_language_model
import pytest
from helpers import ROOT, assert_close, assert_same, run_python
from keras_hub import layers, models

import tf_optim

VOCABULARY, LAYERS, HEADS, WIDTH, INNER = SIZES = 50, 3, 4, 32, 64
LENGTH = {"max_sequence_length": 16}
MODELS = {
    "BERT": lambda: models.BertTextClassifier(
        models.BertBackbone(*SIZES, **LENGTH), 3, preprocessor=None
    ),
    "DistilBERT": lambda: models.DistilBertTextClassifier(
        models.DistilBertBackbone(*SIZES, **LENGTH), 3, preprocessor=None
    ),
    "masked BERT": lambda: models.BertMaskedLM(
        models.BertBackbone(*SIZES, **LENGTH), preprocessor=None
    ),
    "GPT-2": lambda: models.GPT2CausalLM(models.GPT2Backbone(*SIZES, **LENGTH), preprocessor=None),
    "Llama": lambda: models.LlamaCausalLM(
        models.LlamaBackbone(*SIZES, num_key_value_heads=2), preprocessor=None
    ),
    "Gemma": lambda: models.GemmaCausalLM(
        models.GemmaBackbone(VOCABULARY, LAYERS, HEADS, 2, WIDTH, 2 * INNER, head_dim=8),
        preprocessor=None,
    ),
    "Mixtral": lambda: models.MixtralCausalLM(
        models.MixtralBackbone(*SIZES, num_key_value_heads=2, num_experts=4, top_k=2),
        preprocessor=None,
    ),
    "T5": lambda: models.T5Backbone(*SIZES),
    "ViT": lambda: models.ViTImageClassifier(
        models.ViTBackbone((16, 16, 3), 4, *SIZES[1:]), 3, preprocessor=None
    ),
    "Whisper": lambda: models.WhisperBackbone(
        *SIZES, num_mels=8, max_encoder_sequence_length=16, max_decoder_sequence_length=16
    ),
    "ResNet": lambda: models.ResNetImageClassifier(
        models.ResNetBackbone(
            [64], [7], [64, 8, 8, 8], [2] * 4, [1, 2, 2, 2], "basic_block", image_shape=(32, 32, 3)
        ),
        3,
        preprocessor=None,
    ),
}

# Each table has expressions for paths, of which the first that is found holds.
# A depth is a number, or a function of the numbers in the path.
ENCODER = [
    (r"transformer_layer_(\d)", lambda i: LAYERS + 1 - i),
    ("embedding", LAYERS + 2),
    ("pooled", 1),
    ("", 0),
]
TIED = [
    (r"(?:transformer_layer|decoder_block)_(\d)", lambda i: LAYERS - 1 - i),
    ("embedding", LAYERS),
    ("", 0),
]
UNTIED = [
    (r"transformer_layer_(\d)", lambda i: LAYERS - i),
    ("reverse", 0),
    ("embedding", LAYERS + 1),
    ("", 1),
]
STACKS = [
    (r"encoder_layer_(\d)", lambda i: 2 * LAYERS - 1 - i),
    (r"decoder_layer_(\d)", lambda i: LAYERS - 1 - i),
]
DEPTHS = {
    "BERT": ENCODER,
    "DistilBERT": ENCODER,
    "masked BERT": [UNTIED[0], ("mlm_head", 0), ("embedding", LAYERS + 1), ("pooled", 1)],
    "GPT-2": TIED,
    "Llama": UNTIED,
    "Gemma": TIED,
    "Mixtral": UNTIED,
    # The relative positions' two tables have one path, and are checked apart.
    "T5": [
        *STACKS,
        ("token_embedding", 2 * LAYERS),
        ("encoder_output", LAYERS),
        ("decoder_output", 0),
    ],
    "ViT": [
        (r"block_(\d)", lambda i: LAYERS + 1 - i),
        ("embedding", LAYERS + 1),
        ("encoder/ln", 1),
        ("", 0),
    ],
    "Whisper": [
        *STACKS,
        ("encoder_.*embedding", 2 * LAYERS),
        ("encoder_layer_norm|embedding", LAYERS),
        ("", 0),
    ],
    "ResNet": [
        (r"stack(\d)_block(\d)", lambda stack, block: 8 - 2 * stack - block),
        ("conv1", 9),
        ("", 0),
    ],
}
# A matrix is as Muon sees it.
SQUARE, UP, DOWN = (
    ("kernel", (1, WIDTH, WIDTH)),
    ("kernel", (1, WIDTH, INNER)),
    ("kernel", (1, INNER, WIDTH)),
)
COMMON = [
    ("bias$", ("bias", None)),
    ("(gamma|beta|scale|weight)$", ("norm", None)),
    ("reverse_embeddings|logits/|predictions/", ("head", None)),
    ("(^|/|_)position_embedding/embeddings$|class_token", ("position", None)),
    ("embeddings$", ("embedding", None)),
    ("(query|key|value|attention_output)/|pooled_dense|mlm_head", SQUARE),
    ("feedforward_(intermediate|gate)_dense", UP),
    ("feedforward_output_dense", DOWN),
]
TWO_HEADS = ("(key|value)/kernel", ("kernel", (1, WIDTH, 16)))
KINDS = {
    "Llama": [TWO_HEADS],
    "Gemma": [TWO_HEADS, ("ffw_gating", UP), ("ffw_linear", DOWN)],
    "Mixtral": [
        TWO_HEADS,
        ("sparse_feedforward_gate", ("kernel", (1, WIDTH, 4))),
        ("expert_feedforward_output", ("kernel", (4, INNER, WIDTH))),
        ("expert_feedforward", ("kernel", (4, WIDTH, INNER))),
    ],
    "T5": [
        ("attention/.*projector", SQUARE),
        ("(input|gate)_projector", UP),
        ("output_projector", DOWN),
    ],
    "ViT": [
        ("patch_embedding/kernel", ("kernel", (1, 4 * 4 * 3, WIDTH))),
        ("dense_1/k", UP),
        ("dense_2/k", DOWN),
    ],
    "Whisper": [
        ("conv_layer_1/kernel", ("kernel", (1, 3 * 8, WIDTH))),
        ("conv_layer_2/kernel", ("kernel", (1, 3 * WIDTH, WIDTH))),
    ],
    "ResNet": [
        ("conv1_conv", ("kernel", (1, 7 * 7 * 3, 64))),
        ("stack0.*conv", ("kernel", (1, 9 * 64, 64))),
        ("stack1_block0_0_conv", ("kernel", (1, 64, 8))),
        ("stack1_block0_1_conv", ("kernel", (1, 9 * 64, 8))),
        ("_0_conv", ("kernel", (1, 8, 8))),
        ("conv/kernel", ("kernel", (1, 9 * 8, 8))),
    ],
}


def look_up(table, path):
    found, value = next(
        (found, value) for pattern, value in table if (found := re.search(pattern, path))
    )
    return value(*map(int, found.groups())) if callable(value) else value


def new_model(name):
    keras.utils.set_random_seed(0)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*does not support masking")
        return MODELS[name]()


@pytest.mark.parametrize("name", MODELS)
def test_kinds_matrices_and_depths(name):
    model = new_model(name)
    plan = tf_optim.create_optimizer(model, "muon", 1.0, 0.1, layer_decay=0.75).plan()
    assert len(plan) == len(model.trainable_variables)
    kinds = {line["path"]: (line["kind"], line["matrix"]) for line in plan}
    assert kinds == {path: look_up([*KINDS.get(name, ()), *COMMON], path) for path in kinds}
    depths = {
        line["path"]: line["depth"] for line in plan if line["path"] != "self_attention/embeddings"
    }
    assert depths == {path: look_up(DEPTHS[name], path) for path in depths}
    relative = [line["depth"] for line in plan if line["path"] not in depths]
    assert relative == ([2 * LAYERS - 1, LAYERS - 1] if name == "T5" else [])
    for line in plan:
        assert line["learning_rate"] == line["lr_scale"] == pytest.approx(0.75 ** line["depth"])
        assert line["weight_decay"] == (0 if line["kind"] in ("bias", "norm", "position") else 0.1)
        assert line["rule"] == ("Muon" if line["kind"] == "kernel" else "AdamW")


def test_lora_factors_have_their_block_s_depth():
    model = new_model("Gemma")
    model.backbone.enable_lora(2)
    plan = tf_optim.create_optimizer(model, "muon", layer_decay=0.5).plan()
    # The query's factors, the value's.
    one_block = [
        (1, WIDTH, HEADS * 2),
        (1, 2, 8),
        (1, WIDTH, 2 * 2),
        (1, 2, 8),
    ]
    assert [(x["depth"], x["matrix"]) for x in plan] == [
        (depth, view) for depth in (2, 1, 0) for view in one_block
    ]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("option", ["lazy", "catch_up"])
@pytest.mark.parametrize("from_the_factory", [False, True])
def test_a_position_table_beside_a_lazy_one_gives_no_warning(from_the_factory, option):
    model = keras.Sequential(
        [keras.Input((8,), dtype="int32"), layers.TokenAndPositionEmbedding(VOCABULARY, 8, 4)]
    )
    options, unseen = {option: True}, model.get_weights()[0][8:]
    model.compile(
        tf_optim.create_optimizer(model, **options)
        if from_the_factory
        else tf_optim.Adam(**options),
        "mse",
    )
    model.fit(np.arange(8)[None], np.ones((1, 8, 4)), verbose=0)
    assert_same([model.get_weights()[0][8:]], [unseen])


@pytest.mark.parametrize("reduction", ["sum_over_batch_size", "mean_with_sample_weight"])
def test_a_padded_language_model_accumulates_to_the_whole_batch(reduction):
    assert_close(
        *(
            padded_language_model.trained(reduction, **options)
            for options in ({"micro_batches": 3}, {})
        )
    )


def test_a_padded_language_model_on_two_replicas():
    assert "equal" in run_python(padded_language_model.__file__)


def counting_model(name):
    model = new_model(name)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(
        tf_optim.create_optimizer(model, "muon", 0.02, 0.01, layer_decay=0.9),
        loss,
        jit_compile=False,
    )
    return model


@pytest.mark.parametrize("name", ["GPT-2", "Gemma", "Llama", "Mixtral"])
def test_muon_trains_tied_and_untied_language_models_and_resumes(name, tmp_path):
    # Each token follows from the one before.
    ids = (np.arange(64)[:, None] + 7 * np.arange(9)) % VOCABULARY
    x, y = {"token_ids": ids[:, :-1], "padding_mask": np.ones((64, 8), "int32")}, ids[:, 1:]
    model = counting_model(name)
    losses = model.fit(x, y, 16, epochs=12, verbose=0, shuffle=False).history["loss"]
    assert losses[-1] < 0.1 * np.log(VOCABULARY)
    model.save_weights(tmp_path / "m.weights.h5")
    resumed = counting_model(name)
    resumed.load_weights(tmp_path / "m.weights.h5")
    for each in (model, resumed):
        each.optimizer.apply(
            [np.ones(v.shape, "float32") for v in each.trainable_variables],
            each.trainable_variables,
        )
    assert_same(resumed.get_weights(), model.get_weights())


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [[], ["--lora", "8"]], ids=["full", "lora"])
def test_the_pretrained_example(arguments):
    output = run_python(ROOT / "examples" / "finetune_pretrained.py", *arguments)
    saved, resumed, final = map(float, re.findall(r"Held-out accuracy.*?([\d.]+)%", output))
    assert saved == resumed
    assert final >= 90
