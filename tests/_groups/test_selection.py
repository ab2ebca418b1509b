"""Predicates and patterns, in groups and in `no_weight_decay`."""

import fnmatch
import pickle

import keras
import pytest
from helpers import compiled, fit, named, small_model
from hypothesis import given, settings
from hypothesis import strategies as st

import tf_optim
from tf_optim._groups import selection

NAMES = ("stem", "body", "head")


def is_square(variable):
    return tuple(variable.shape) == (3, 3)


def column(optimizer, key):
    return [line[key] for line in optimizer.plan()]


@pytest.mark.parametrize("factory", [False, True])
def test_a_predicate_is_saved_as_its_answers(factory, tmp_path):
    model = small_model()
    groups = [{"params": [lambda v: is_square(v), model.layers[-1].bias], "lr_scale": 2}]
    fit(
        compiled(
            model,
            tf_optim.create_optimizer(model, groups=groups)
            if factory
            else tf_optim.Adam(groups=groups),
        )
    )
    model.save(tmp_path / "m.keras")
    copy = pickle.loads(pickle.dumps(model.optimizer))
    copy.build(model.trainable_variables)
    for optimizer in (
        model.optimizer,
        keras.saving.load_model(tmp_path / "m.keras").optimizer,
        copy,
    ):
        assert column(optimizer, "lr_scale") == [2, 1, 2, 1, 1, 2]


def test_a_predicate_without_answers_is_copied_but_not_saved():
    model, optimizer = small_model(), tf_optim.Adam(groups=[{"params": is_square, "lr_scale": 2}])
    with pytest.raises(ValueError, match="cannot be saved before it has met the variables"):
        optimizer.get_config()
    for copy in (optimizer.fresh_copy(), pickle.loads(pickle.dumps(optimizer))):
        copy.build(model.trainable_variables)
        assert column(copy, "lr_scale") == [2, 1, 2, 1, 1, 1]


@pytest.mark.parametrize(
    "exempt",
    [
        lambda m: "body",
        lambda m: m.layers[1],
        lambda m: [m.layers[1].kernel],
        lambda m: lambda v: "body" in v.path,
    ],
    ids=["pattern", "layer", "variable", "predicate"],
)
def test_no_weight_decay_wins_over_a_group_and_is_saved(exempt, tmp_path):
    model = small_model(NAMES)
    model.layers[1].trainable = False
    groups = [{"params": ["body/kernel", "head/kernel"], "weight_decay": 0.5}]
    optimizer = tf_optim.create_optimizer(
        model, "adamw", weight_decay=0.1, groups=groups, no_weight_decay=exempt(model)
    )
    fit(compiled(model, optimizer))
    model.save(tmp_path / "m.keras")
    for each in (model, keras.saving.load_model(tmp_path / "m.keras")):
        each.layers[1].trainable = True
        each.optimizer.build(each.trainable_variables)
        assert column(each.optimizer, "weight_decay") == [0.1, 0, 0, 0, 0.5, 0]
        each.optimizer.exclude_from_weight_decay(var_names="stem")
        assert column(each.optimizer, "weight_decay") == [0, 0, 0, 0, 0.5, 0]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (
            {"no_weight_decay": "haed"},
            ValueError,
            "'haed' in `no_weight_decay` matches no variable",
        ),
        ({"no_weight_decay": 3}, TypeError, "`no_weight_decay` must hold"),
        ({"groups": [{"params": lambda v: False}]}, ValueError, "is empty"),
        ({"groups": [{"params": keras.layers.Dense}]}, TypeError, "must hold"),
        ({"groups": [{"params": is_square}, {"params": "stem"}]}, ValueError, "in two groups"),
    ],
)
def test_bad_selections(options, error, message):
    with pytest.raises(error, match=message):
        tf_optim.create_optimizer(small_model(NAMES), **options)


@settings(max_examples=500)
@given(
    st.text("ab/*?[]!", max_size=6), st.lists(st.text("ab/[]", min_size=1, max_size=6), max_size=6)
)
def test_the_index_finds_what_trying_every_path_finds(pattern, paths):
    tried = [f"*/{pattern.removeprefix('/')}{end}" for end in ("", "/*")]
    expected = [
        i
        for i, path in enumerate(paths)
        if any(fnmatch.fnmatchcase(f"/{path}", each) for each in tried)
    ]
    assert selection.Candidates(further_paths=paths).matching(pattern) == expected


def test_patterns_are_tried_as_often_as_there_are_variables_not_pairs(monkeypatch):
    tried = []
    monkeypatch.setattr(
        selection, "fnmatchcase", lambda *x: tried.append(x) or fnmatch.fnmatchcase(*x)
    )
    variables = [named(f"layer_{i}/{name}", [1.0]) for i in range(100) for name in "ab"]
    groups = [{"params": f"*_{i}/*", "lr_scale": i} for i in range(100)]
    assert column(tf_optim.create_optimizer(variables, groups=groups), "lr_scale") == [
        i // 2 for i in range(200)
    ]
    assert len(tried) <= 3 * len(variables)
