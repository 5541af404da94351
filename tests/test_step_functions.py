"""The contract that every step function keeps, on every back end.

Any chunks give what the truth gives on the whole sequences. The state is all that passes between
them, so it can be saved. Batch elements are independent, unless they learn together.
"""

import copy
import io
from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from numpy.testing import assert_allclose, assert_equal
from training.support import normal, randomised

import keras_rnnbook as rb
from keras_rnnbook.export.c.compiled import CompiledStep
from keras_rnnbook.export.c.library import generate_library
from keras_rnnbook.export.learning import prepare_learner
from keras_rnnbook.export.litert import write_litert
from keras_rnnbook.export.onnx import convert_step, save_onnx
from keras_rnnbook.export.saved_model import write_saved_model
from keras_rnnbook.export.source import Source
from keras_rnnbook.export.streaming import fixed_shape_step, streaming_step
from keras_rnnbook.export.totals import Float32Totals
from keras_rnnbook.graph import CausalModel, Chunk, ModelStep, StepFunction
from keras_rnnbook.graph.sampling import NextTokenStep
from keras_rnnbook.models.encoder_decoder import decoder_step

pytestmark = pytest.mark.filterwarnings("ignore:.*The learner goes on:RuntimeWarning")

BATCH, STEPS = 2, 24


class Subject(NamedTuple):
    step: StepFunction
    inputs: list  # whole sequences
    truth: Callable  # from those to the outputs, without their warm-up
    start: dict | None = None  # the first state, if that is not the step's own


def rich_model(recurrent):
    """A stride, a warm-up, an input without a time axis, a running total and a last state."""
    x, start = keras.Input((None, 2), name="x"), keras.Input((3,), name="start")
    h = layers.Conv1D(2, 4, strides=2)(x)
    h = recurrent.GRU(3, return_sequences=True)(h, initial_state=start)
    outputs = [layers.Dense(2)(h), layers.GlobalAveragePooling1D()(h), recurrent.LSTM(2)(h)]
    kind = keras.Model if recurrent is layers else rb.Model
    return randomised(kind([x, start], outputs))


def of_model(make_step, recurrent=rb.layers):
    model = rich_model(recurrent)
    return Subject(make_step(model), [normal(BATCH, STEPS, 2), normal(BATCH, 3)], model)


def in_process(model):
    return ModelStep(CausalModel(model, "A test"), trims_warm_up=False)


def for_files(model):
    source = Source(model, None)
    return streaming_step(source, source.causal(), trims_warm_up=False).step


def of_fixed_shape(model):
    return Float32Totals(fixed_shape_step(Source(model, None), 4).step)


def next_token():
    stack = [layers.Embedding(5, 2), rb.layers.GRU(3, return_sequences=True), layers.Dense(5)]
    model = randomised(rb.Sequential([keras.Input((None,), dtype="int32"), *stack]))
    ids = np.random.default_rng(0).integers(0, 5, (BATCH, STEPS), "int32")
    return Subject(
        NextTokenStep(CausalModel(model, "A test")), [ids], lambda xs: [model(*xs)[:, -1]]
    )


def decoder():
    model = rb.models.EncoderDecoder(
        rb.layers.GRU(3), rb.layers.GRU(3), source_vocabulary_size=5, target_features=2
    )
    step, source = decoder_step(randomised(model)), np.array([[1, 4, 2], [3, 3, 1]], "int32")
    state, _ = step.encode(source)
    start = {name: x.numpy() for name, x in state.items()}
    return Subject(step, [normal(BATCH, STEPS, 2)], lambda y: [model([source, *y])[:, -1]], start)


def learner(recurrent=None, gradient="rtrl", **options):
    stack = [recurrent or rb.layers.SRN(3, return_sequences=True), layers.Dense(1)]
    model = randomised(rb.Sequential([keras.Input((None, 2)), *stack]))
    model.compile(keras.optimizers.Adam(0.02), "mse", gradient=gradient)
    learner = rb.OnlineLearner(model, **options)
    x, y = 50 + 3 * normal(BATCH, STEPS, 2), normal(BATCH, STEPS, 1)
    x[0, 5], x[1, 9, 0], x[1, 13, 1], y[0, 7] = np.nan, np.nan, -9999, np.nan
    expected = copy.deepcopy(learner).learn(x, y)
    exported, _ = prepare_learner(learner, None, None, BATCH)
    return Subject(exported.step, [x, y], lambda _: [expected])


SUBJECTS = {
    "model": lambda: of_model(in_process),
    "stock model": lambda: of_model(in_process, layers),
    "model for files": lambda: of_model(for_files),
    "stock model for files": lambda: of_model(for_files, layers),
    "fixed shape": lambda: of_model(of_fixed_shape),
    "next token": next_token,
    "decoder": decoder,
    "learner": lambda: learner(standardize=True, delay=2, update_every=3),
    "projected learner": lambda: learner(
        rb.layers.LSTM(3, proj_size=2, return_sequences=True), "snap1", standardize=True
    ),
}
LEARNERS = {"learner", "projected learner"}


@cache
def subject(name):
    return SUBJECTS[name]()


@cache
def traced(name):
    step = subject(name).step

    @tf.function(
        autograph=False, input_signature=[step.state, [x.spec for x in step.inputs.values()]]
    )
    def function(state, inputs):
        return step(step.variables, state, Chunk(inputs))

    return lambda state, chunk: tf.nest.map_structure(np.asarray, function(state, chunk.inputs))


def in_onnx(name, folder):
    step = subject(name).step
    return save_onnx(step, convert_step(step), folder / "step.onnx")


def in_c(name):
    step = subject(name).step
    return CompiledStep(generate_library(step, convert_step(step, native_nodes=False), "step")).run


BACK_ENDS = {
    "tensorflow": lambda name, _: traced(name),
    "onnx": in_onnx,
    "litert": lambda name, folder: write_litert(subject(name).step, folder / "step.tflite").run,
    "c": lambda name, _: in_c(name),
    "saved model": lambda name, folder: (
        write_saved_model({"step": subject(name).step}, folder)["step"].run
    ),
}


def through_a_file(state):
    np.savez(file := io.BytesIO(), **state)
    file.seek(0)
    return dict(np.load(file))


def chunks_of(step, inputs, hops):
    """Uneven chunks of so many hops, unless the step function leaves no choice."""
    first = next(iter(step.inputs.values()))
    if first.timing is None:  # It takes one time step, which has no axis.
        return [[x[:, t] for x in inputs] for t in range(STEPS)]
    edges = [0, *np.cumsum(hops) * step.hop, STEPS]
    if first.spec.shape[1]:
        edges = range(0, STEPS + 1, first.spec.shape[1])
    timings = [x.timing for x in step.inputs.values()]
    return [
        [x[:, start:stop] if timing else x for x, timing in zip(inputs, timings, strict=True)]
        for start, stop in pairwise(edges)
    ]


def streamed(name, run, hops, elements=slice(None)):
    """The outputs for some batch elements. The state goes through a file after each chunk."""
    step, inputs, _, start = subject(name)
    inputs = [x[elements] for x in inputs]
    if start:
        state = {key: x[elements] for key, x in start.items()}
    else:
        state = tf.nest.map_structure(np.asarray, step.initial_state(len(inputs[0])))
    parts = []
    for chunk in chunks_of(step, inputs, hops):
        state, outputs = run(through_a_file(state), Chunk(chunk))
        assert {key: x.dtype for key, x in state.items()} == {
            key: spec.dtype.as_numpy_dtype for key, spec in step.state.items()
        }
        parts.append(outputs)
    return [
        np.hstack(ys)[:, timing.warm_up :] if timing else ys[-1]
        for timing, *ys in zip(step.outputs.values(), *parts, strict=True)
    ]


def assert_keeps_the_contract(name, run):
    step, inputs, truth, _ = subject(name)
    expected = [np.asarray(y) for y in truth(inputs)]
    weights = [variable.numpy() for variable in step.variables]
    groups = [slice(0, 1), slice(1, 2)] if name not in LEARNERS else []
    if next(iter(step.inputs.values())).spec.shape[0] != 1:
        groups.append(slice(None))
    for elements in groups:
        for hops in [], [1, 1, 5, 2]:
            for actual, correct in zip(streamed(name, run, hops, elements), expected, strict=True):
                assert_allclose(actual, correct[elements], rtol=1e-5, atol=1e-5, equal_nan=False)
    assert_equal([variable.numpy() for variable in step.variables], weights)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.xdist_group("step functions")
@pytest.mark.parametrize(
    ("name", "back_end"),
    [
        *((name, "tensorflow") for name in SUBJECTS if name not in LEARNERS),
        ("model for files", "onnx"),
        ("model for files", "saved model"),
        ("fixed shape", "litert"),
        ("decoder", "onnx"),
        slow("stock model for files", "onnx"),
        slow("stock model for files", "saved model"),
        slow("fixed shape", "onnx"),
        slow("fixed shape", "c"),
        slow("fixed shape", "saved model"),
        slow("decoder", "saved model"),
        slow("learner", "tensorflow"),
        slow("learner", "onnx"),
        slow("learner", "saved model"),
        slow("projected learner", "onnx"),
    ],
)
def test_chunks_batch_elements_and_saving_change_nothing(name, back_end, tmp_path):
    if back_end == "litert":
        pytest.importorskip("ai_edge_litert")
    assert_keeps_the_contract(name, BACK_ENDS[back_end](name, tmp_path))


@pytest.mark.parametrize("name", ["model", "stock model", "next token", "decoder"])
def test_the_weights_are_an_argument(name):
    step, inputs, _, start = subject(name)
    chunk = Chunk([tf.constant(x) for x in chunks_of(step, inputs, [4])[0]])
    state = start or step.initial_state(BATCH)
    before = [variable.numpy() for variable in step.variables]
    other = [tf.constant(x / 2) for x in before]
    _, actual = step(other, state, chunk)
    _, unchanged = step(step.variables, state, chunk)
    for variable, value in zip(step.variables, other, strict=True):
        variable.assign(value)
    _, expected = step(step.variables, state, chunk)
    for variable, value in zip(step.variables, before, strict=True):
        variable.assign(value)
    assert_allclose(actual[0], expected[0], atol=1e-6)
    assert not np.allclose(actual[0], unchanged[0], atol=1e-3)
