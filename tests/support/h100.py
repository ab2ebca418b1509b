"""Counts what a step would do on an H100, from the programs that XLA's GPU compiler makes of it.

Nothing runs on a GPU and nothing is autotuned, so these are counts and never times. The compiler is
JAX's, which is not exactly TensorFlow's.
"""

import contextlib
import functools
import json
import math
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import audit
import tensorflow as tf

from tf_optim._keras import hooks, steps
from tf_optim._runtime import launch

_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(.*)")
_CALLED = re.compile(r"(?:calls|body|condition|branch_computations|\w+e_computation)=(\{.*?\}|\S+)")
KERNELS = ("fusion", "custom-call", "sort")
# Their results can be as large as a table although they touch only some rows, or none.
_IN_PLACE = (
    *("parameter", "tuple", "get-tuple-element", "bitcast", "fusion", "conditional", "while"),
    *("scatter", "dynamic-update-slice", "opt-barrier"),
)
# TensorFlow runs these without a kernel on the device.
_FREE = (
    *audit.ON_HOST,
    *audit.CALLS,
    *("Identity", "IdentityN", "Reshape", "Squeeze", "ExpandDims", "EnsureShape", "NoOp"),
    *("ReadVariableOp", "AssignVariableOp", "VariableShape", "Bitcast", "If", "StatelessIf"),
)


class Instruction(NamedTuple):
    kind: str
    size: int  # the elements of its largest result
    read: int  # those of its largest operand
    called: list  # the names of computations
    line: str


class Program:
    """A compiled program, on the way through it that has the most launches.

    So a skipped step does not count, and a loop's body counts once.
    """

    def __init__(self, text, temporary_bytes):
        self.temporary_bytes = temporary_bytes
        self._computations = {}
        for block in re.split(r"\n(?=(?:ENTRY )?%)", text)[1:]:
            name = "ENTRY" if block.startswith("ENTRY") else block[1:].split()[0]
            self._computations[name] = _parsed(block)
        self.instructions = self._run_by("ENTRY")

    def _run_by(self, name):
        found = []
        for instruction in self._computations[name]:
            found.append(instruction)
            if instruction.kind == "conditional":
                found += max(map(self._run_by, instruction.called), key=_launches)
            elif instruction.kind != "fusion":
                found += [x for called in instruction.called for x in self._run_by(called)]
        return found

    def of_kind(self, *kinds):
        return [instruction for instruction in self.instructions if instruction.kind in kinds]

    def passes(self, is_large):
        """The instructions, also in fusions, that go through all of an array that `is_large`."""
        fused = [x for fusion in self.of_kind("fusion") for x in self._run_by(fusion.called[0])]
        return [
            x.line
            for x in self.instructions + fused
            if (x.kind not in _IN_PLACE and is_large(x.size))
            or (x.kind == "reduce" and is_large(x.read))
        ]


def _launches(instructions):
    return sum(instruction.kind in (*KERNELS, "copy") for instruction in instructions)


def _parsed(block):
    sizes = {}
    instructions = []
    for match in filter(None, map(_INSTRUCTION.match, block.splitlines())):
        name, result, kind, operands, attributes = match.groups()
        shapes = re.findall(r"\w\[([\d,]*)\]", result)
        sizes[name] = max((math.prod(map(int, re.findall(r"\d+", x))) for x in shapes), default=0)
        read = max((sizes.get(x, 0) for x in re.findall(r"%([\w.-]+)", operands)), default=0)
        called = re.findall(r"%([\w.-]+)", " ".join(_CALLED.findall(attributes)))
        instructions.append(Instruction(kind, sizes[name], read, called, match[0][:200]))
    return instructions


@functools.cache
def _compiler():
    command = [sys.executable, Path(__file__).with_name("h100_compiler.py")]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


@functools.lru_cache(maxsize=64)
def _compiled(serialized):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "module.pb")
        path.write_bytes(serialized)
        print(path, file=_compiler().stdin, flush=True)
        answer = json.loads(_compiler().stdout.readline())
    if "error" in answer:
        raise RuntimeError(answer["error"])
    return Program(**answer)


def program_of(function, *arguments):
    """Compiles a `tf.function` that has `jit_compile=True`."""
    return _compiled(function.experimental_get_compiler_ir(*arguments)(stage="hlo_serialized"))


class Step(NamedTuple):
    """The programs of one step, and the plain operations between them."""

    programs: list
    operations: int = 0

    def _count(self, *kinds):
        return sum(len(program.of_kind(*kinds)) for program in self.programs)

    @property
    def kernels(self):
        return self._count(*KERNELS) + self.operations

    @property
    def copies(self):
        return self._count("copy")

    @property
    def launches(self):
        return self.kernels + self.copies

    @property
    def loops(self):
        return self._count("while")

    @property
    def largest_copy(self):
        """In elements."""
        return max(
            (x.size for program in self.programs for x in program.of_kind("copy")), default=0
        )

    @property
    def temporary_bytes(self):
        """Of the program that needs the most."""
        return max((program.temporary_bytes for program in self.programs), default=0)

    def passes(self, is_large):
        return [line for program in self.programs for line in program.passes(is_large)]

    def __repr__(self):
        return (
            f"{self.kernels} kernels, {self.copies} copies of up to {self.largest_copy} elements, "
            f"{self.loops} loops, {self.temporary_bytes / 1e6:.1f} MB"
        )


def on_one_gpu(function, *arguments):
    """Returns the step as Keras runs it on one GPU, where XLA compiles it whole."""
    with audit.as_on_a_gpu():
        whole = tf.function(function, jit_compile=True, autograph=False)
        return Step([program_of(whole, *arguments)])


def on_a_replica(function, *arguments):
    """Returns the step as it runs under a strategy, where XLA compiles only our kernels.

    It takes the step once on this machine, to learn what the kernels are called with.
    """
    with audit.as_on_a_gpu():
        with _collecting_programs() as programs:
            function(*arguments)
        graph = audit.Graph(tf.function(function, autograph=False), *arguments)
    plain = [node for node, is_compiled in graph.nodes() if not is_compiled]
    return Step(programs, sum(node.op not in _FREE for node in plain))


@contextlib.contextmanager
def _collecting_programs():
    programs = []
    traced = launch.traced

    def collecting(body, static, signature, mode, *others):
        kernel = traced(body, static, signature, mode, *others)
        if mode.runs_as != "xla":
            return kernel
        compiled = tf.function(lambda *tensors: kernel(*tensors), jit_compile=True, autograph=False)

        def run(*tensors):
            if tf.executing_eagerly():
                programs.append(program_of(compiled, *tensors))
            return kernel(*tensors)

        return run

    with mock.patch.object(launch, "traced", collecting):
        yield programs


def fit_step(model, x, y):
    """Returns the step of a compiled model's `fit` on one GPU."""
    model.optimizer.build(model.trainable_variables)
    train_step = hooks.step_of(model, "train_step", steps.weigh_keras_3)
    if not steps.needs_corrections(model):
        train_step = model.train_step
    return on_one_gpu(lambda *batch: train_step(batch), tf.constant(x), tf.constant(y))
