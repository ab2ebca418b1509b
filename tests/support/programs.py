"""Reads the program that XLA compiles for a step."""

import math
import re

import tensorflow as tf


def step_program(optimizer, shape, dtype="float32"):
    w = tf.Variable(tf.ones(shape, dtype))
    optimizer.build([w])
    step = tf.function(lambda g: optimizer.apply([g], [w]), jit_compile=True)
    return step.experimental_get_compiler_ir(tf.ones(shape, dtype))("optimized_hlo")


def large_instructions(program, least):
    """The kinds of instruction, outside fused loops, whose result has at least `least` elements."""
    parts = [
        part
        for part in program.split("\n\n")
        if not part.lstrip().startswith(("%fused", "%wrapped"))
    ]
    found = re.findall(r"= \w+\[([\d,]+)\]\S* ([\w-]+)\(", "".join(parts))
    return {kind for shape, kind in found if math.prod(map(int, shape.split(","))) >= least}
