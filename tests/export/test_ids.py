"""An id outside the vocabulary is an error in every file, raised by the file's own check."""

from functools import partial

import keras
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from keras import layers
from numpy.testing import assert_allclose

import keras_rnnbook as rb

ERRORS = onnxruntime.capi.onnxruntime_pybind11_state
REFUSALS = ERRORS.Fail, ERRORS.RuntimeException, ERRORS.InvalidArgument, tf.errors.OpError
DTYPES = {"tensor(float)": "float32", "tensor(int64)": "int64", "tensor(double)": "float64"}


def in_onnx(model, folder, verify=False, **options):
    path = rb.export.to_onnx(model, folder / "m", verify=verify, **options).path
    session = onnxruntime.InferenceSession(path)
    state = {}
    for x in session.get_inputs():
        if x.name.startswith("state_"):
            shape = [size if isinstance(size, int) else 1 for size in x.shape]
            state[x.name] = np.zeros(shape, DTYPES[x.type])
    return lambda **inputs: session.run(None, inputs | state)[0]


def in_litert(model, folder, verify=False):
    path = rb.export.to_litert(model, folder / "m", steps=2, verify=verify).path
    step = Interpreter(str(path)).get_signature_runner()
    state = {k: np.zeros(x["shape"], x["dtype"]) for k, x in step.get_input_details().items()}
    return lambda **inputs: step(**state | inputs)["y"]


def in_saved_model(model, folder, verify=False):
    """Return a callable for each signature that takes ids: the default one, and any step."""
    loaded = tf.saved_model.load(rb.export.to_saved_model(model, folder / "m", verify=verify).path)

    def run(name, **inputs):
        signature = loaded.signatures[name]
        if any(key.startswith("state_") for key in signature.structured_input_signature[1]):
            inputs |= loaded.signatures["initial_state"](batch_size=1)
        return signature(**inputs)["y"]

    return [partial(run, name) for name in ("serving_default", "step") if name in loaded.signatures]


# Each gives the callables of one export.
FILES = {
    "onnx": lambda *args: [in_onnx(*args)],
    "litert": lambda *args: [in_litert(*args)],
    "saved model": in_saved_model,
    "onnx step": lambda *args: [in_onnx(*args, streaming=True)],
}


def reader(front, kind=keras.Model, shape=(None,), dtype="int32"):
    x = keras.Input(shape, dtype=dtype, name="x")
    return kind(x, rb.layers.SRN(3, return_sequences=True, name="y")(front(x)))


def refuses(run, rule="Expected.the.ids.for", **inputs):
    # LiteRT gives a node's type, and not its name.
    with pytest.raises((*REFUSALS, RuntimeError), match=f"{rule}|RESHAPE"):
        run(**inputs)


@pytest.mark.parametrize("kind", [keras.Model, rb.Model])
@pytest.mark.parametrize("file", FILES)
def test_in_each_kind_of_file(tmp_path, file, kind):
    model = reader(layers.Embedding(5, 2), kind)
    good = np.int32([[0, 4]])
    for run in FILES[file](model, tmp_path):
        for wrong in -1, -6, 5:
            refuses(run, x=np.int32([[1, wrong]]))
        assert_allclose(run(x=good), model(good), atol=1e-6)


class FromOne(layers.Embedding):
    per_step = True

    def call(self, inputs):
        return super().call(inputs + 1)


@pytest.mark.parametrize(
    ("front", "shape", "dtype", "good", "bad"),
    [
        (lambda x: layers.Embedding(5, 2)(x[..., 0]), (None, 2), "float32", [4, -9], [-1, 0]),
        (lambda x: layers.Embedding(5, 2)(x - 1), (None,), "int64", 5, 0),
        (lambda x: layers.Embedding(5, 2)(x), (None,), "float32", 4, np.nan),
        (lambda x: layers.Embedding(300, 2)(x), (None,), "int8", 127, -1),
        (lambda x: keras.Sequential([layers.Embedding(5, 2)])(x), (None,), "int32", 4, -1),
    ],
    ids=["column", "shifted", "float", "narrow", "nested"],
)
@pytest.mark.parametrize("kind", [keras.Model, rb.Model])
def test_wherever_the_ids_come_from(tmp_path, kind, front, shape, dtype, good, bad):
    model = reader(front, kind, shape, dtype)
    # The verification must find valid ids by itself, and does so alike for both classes.
    run = in_onnx(model, tmp_path, verify=kind is keras.Model)
    good = np.array([[good]], dtype)
    assert_allclose(run(x=good), model(good), atol=1e-6)
    refuses(run, x=np.array([[bad]], dtype))
    assert run(x=good[:0]).shape == (0, 1, 3)


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("dtype", ["uint8", "int16", "int8", "uint16", "int64", "float32"])
@pytest.mark.parametrize("file", ["litert", "onnx"])
def test_ids_of_any_dtype(tmp_path, file, dtype):
    model, good = reader(layers.Embedding(5, 2), dtype=dtype), np.array([[0, 4]], dtype)
    (run,) = FILES[file](model, tmp_path, dtype == "uint8")
    assert_allclose(run(x=good), model(good), atol=1e-6)
    refuses(run, x=good + 1)


def test_ragged_ids_within_a_model(tmp_path):
    class Bag(layers.Layer):
        def __init__(self):
            super().__init__(name="y")
            self.words = layers.Embedding(5, 2)

        def build(self, _):
            self.words.build()

        def call(self, x):
            return tf.reduce_sum(self.words(tf.ragged.boolean_mask(x, x != 0)), 1)

    x, good = keras.Input((None,), dtype="int32", name="x"), np.int32([[4, 0, 1]])
    model = keras.Model(x, Bag()(x))
    (run,) = in_saved_model(model, tmp_path, verify=True)
    assert_allclose(run(x=good), model(good), atol=1e-6)
    refuses(run, x=-good)


def test_a_subclass_is_checked_on_the_ids_that_it_looks_up(tmp_path):
    model, good = reader(layer := FromOne(5, 2)), np.int32([[-1, 3]])
    run = in_onnx(model, tmp_path, verify=True, samples=good)
    assert_allclose(run(x=good), model(good), atol=1e-6)
    refuses(run, x=good - 1)
    assert type(layer) is FromOne


@pytest.mark.skipif(not hasattr(layers, "ReversibleEmbedding"), reason="needs a later Keras")
def test_an_embedding_that_is_also_the_head(tmp_path):
    x, words = keras.Input((None,), dtype="int32", name="x"), layers.ReversibleEmbedding(5, 2)
    model, good = keras.Model(x, words(words(x), reverse=True)), np.int32([[0, 4]])
    run = in_onnx(model, tmp_path, verify=True)
    assert_allclose(run(x=good), model(good), atol=1e-6)
    refuses(run, x=good - 1)


def test_both_sides_of_an_encoder_decoder(tmp_path):
    sizes = {"source_vocabulary_size": 5, "target_vocabulary_size": 6}
    model = rb.models.EncoderDecoder(rb.layers.SRN(3), rb.layers.SRN(3), **sizes)
    encode = in_onnx(model, tmp_path, part="encoder")
    decode = in_onnx(model, tmp_path, part="decoder")
    assert np.isfinite(encode(source=np.int32([[4]]))).all()
    assert np.isfinite(decode(previous=np.int32([5]))).any()
    for wrong in -1, 6:
        refuses(encode, source=np.int32([[wrong]]))
        refuses(decode, previous=np.int32([wrong]))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("file", ["onnx", "saved model"])
def test_a_learner_checks_ids_and_classes(tmp_path, file):
    model = reader(layers.Embedding(5, 2), rb.Model)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=-1)
    model.compile("sgd", loss, gradient="rtrl")
    run, *_ = FILES[file](rb.OnlineLearner(model), tmp_path, file == "onnx")
    x = np.int32([[1, 4]])
    assert_allclose(run(x=x, target=np.float32([[np.nan, -1]])), model(x), atol=1e-6)
    for wrong in -1, 5:
        refuses(run, x=np.int32([[1, wrong]]), target=np.float32([[0, 2]]))
    for wrong in -2, 3:
        refuses(run, "classes.must", x=x, target=np.float32([[0, wrong]]))


@pytest.mark.parametrize("learns", [False, True])
def test_a_column_of_ids_in_a_nested_model_step_by_step(tmp_path, learns):
    words = layers.Embedding(5, 2, activity_regularizer="l2")
    front = keras.Model(row := keras.Input((None, 2)), words(row[..., 0]))
    model, x = reader(front, rb.Model, (None, 2), "float32"), np.float32([[[4, -9]]])
    model.compile("sgd", "mse", gradient="rtrl")
    target = {"target": np.zeros((1, 1, 3), "float32")} if learns else {}
    run = in_onnx(rb.OnlineLearner(model) if learns else model, tmp_path, streaming=True)
    assert_allclose(run(x=x, **target), model(x), atol=1e-6)
    refuses(run, x=x - 5, **target)


def test_a_negative_id_inside_a_time_distributed_block_is_refused(tmp_path):
    block = keras.Sequential([keras.layers.Embedding(5, 2), keras.layers.Flatten()])
    ids = keras.Input((None, 3), dtype="int32", name="x")
    model = rb.Sequential([ids, keras.layers.TimeDistributed(block), rb.layers.GRU(2)])
    x = np.array([[[1, -1, 2]]], "int32")
    for run in model, rb.Stream(model):
        with pytest.raises(ValueError, match="to lie in"):
            run(x)
    session = onnxruntime.InferenceSession(rb.export.to_onnx(model, tmp_path / "m.onnx").path)
    np.testing.assert_allclose(session.run(None, {"x": abs(x)})[0], model(abs(x)), atol=1e-6)
    with pytest.raises(Exception, match="to_lie_in"):
        session.run(None, {"x": x})
    native = rb.Stream(model, native=True)
    native(abs(x))  # From the second chunk on, only the C code checks.
    with pytest.raises(ValueError, match="to lie in"):
        native(x)
