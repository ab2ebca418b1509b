"""Decides which variables keep their slots in a pack, and in which."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence

import tensorflow as tf

from tf_optim._runtime.budget import COMPILED_FROM, SMALL
from tf_optim._runtime.tiles import ELEMENTWISE
from tf_optim._state.packs import Pack, Place, blocks_for
from tf_optim._state.parameter import Parameter
from tf_optim._update import coefficients, results
from tf_optim._update.config import StaticConfig
from tf_optim._utils.scopes import detached
from tf_optim._utils.segments import BLOCK

# A pack and its temporaries stay in the cache, and several packs are updated side by side.
MOST_BLOCKS = (1 << 18) // BLOCK
# Packs that XLA compiles have a multiple of this, so a few programs serve all models.
SIZE_STEP = (1 << 15) // BLOCK


def create_packs(parameters: Sequence[Parameter]) -> dict[Parameter, Place]:
    """Creates packs for those of the new `parameters` that gain from one. Call it detached."""
    kinds: dict[Hashable, list[Parameter]] = defaultdict(list)
    chosen = [parameter for parameter in parameters if _gains_from_a_pack(parameter)]
    for parameter in chosen:
        kinds[parameter.config.packed, parameter.value.device].append(parameter)
    is_compiled = sum(parameter.config.size for parameter in chosen) >= COMPILED_FROM

    places = {}
    for kind in kinds.values():
        for members in _first_fit(kind):
            blocks = sum(blocks_for(member.config.size) for member in members)
            model = members[0]
            if is_compiled or model.config.quantized:  # int8 state is compiled at any size
                blocks = math.ceil(blocks / SIZE_STEP) * SIZE_STEP
            assert model.config.packed
            pack = Pack(
                model.config.packed.slots, blocks, len(members), model.strategy, model.value.device
            )
            first = 0
            for member in members:
                places[member] = Place(pack, first, member.info.shape)
                first = places[member].stop
    return places


def _first_fit(parameters: Sequence[Parameter]) -> list[list[Parameter]]:
    packs: list[list[Parameter]] = []
    free: list[int] = []
    for parameter in parameters:
        blocks = blocks_for(parameter.config.size)
        index = next((i for i, room in enumerate(free) if room >= blocks), len(packs))
        if index == len(packs):
            packs.append([])
            free.append(MOST_BLOCKS)
        packs[index].append(parameter)
        free[index] -= blocks
    return packs


def _gains_from_a_pack(parameter: Parameter) -> bool:
    config = parameter.config
    # Layers repeat their shapes, but each table would need a program of its own.
    limit = 2 * SMALL if parameter.info.is_embedding else SMALL
    if (
        not 0 < config.size < limit
        or parameter.sharded
        or parameter.overwritten
        or not parameter.has_fixed_shape
    ):
        return False
    # A table that costs only the rows in the batch is cheaper by itself.
    if parameter.is_set_lazy and parameter.info.may_be_table:
        return False
    if parameter.lazy and parameter.info.is_embedding:
        return False
    return can_be_packed(config)


def can_be_packed(config: StaticConfig) -> bool:
    """Returns whether the variable's kernels give the same result on a pack."""
    if config.packed is None:
        return False
    return config.rule.is_packable or _broadcasts_settings(config.packed)


@functools.lru_cache(maxsize=256)
def _broadcasts_settings(config: StaticConfig) -> bool:
    """Returns whether an `elementwise` rule works with a column for each setting.

    It may, say, branch on one.
    """
    used: set[str] = set()

    def update() -> None:
        blocks = 2
        row = tf.zeros((blocks, 1, coefficients.row_length(config.algorithm)), tf.float64)
        h = coefficients.unpack(config, row, ())[1]
        w = tf.zeros((blocks, BLOCK), config.compute_dtype)
        state = {
            slot.name: tf.zeros((blocks, slot.shape[1]), w.dtype) for slot in config.rule_slots
        }
        graph = tf.compat.v1.get_default_graph()
        before = len(graph.get_operations())
        results.checked(config.algorithm, "update", config.rule.update(w, w, state, h), w, state)
        used.update(operation.type for operation in graph.get_operations()[before:])

    try:
        detached(tf.function(update, autograph=False).get_concrete_function)
    except Exception:  # a mistake in the rule shows again in the variable's own kernel
        return False
    return used <= ELEMENTWISE | {"Const", "Fill"}
