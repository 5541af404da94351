"""A verified file is right on other inputs than those of its check."""

import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from numpy.testing import assert_allclose, assert_array_equal

import keras_rnnbook as rb
from keras_rnnbook.layers import GRU, LSTM, NARX, SRN, TDNN, Bidirectional, MaskNaN

SEQ = {"return_sequences": True}


def chain(*parts, kind=rb.Sequential):
    return kind([keras.Input((None, 3), name="x"), *parts])


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("float32")


def exported(kit, model, folder, verify=False, **options):
    path = rb.export.to_onnx(model, folder / "m.onnx", verify=verify, **options).path
    return lambda **inputs: list(kit.run(path, **inputs).values())


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("form", ["call", "dunder_call", "layer"])
def test_an_override_is_exported(kit, tmp_path, form):
    class InUnits(rb.Sequential):
        def call(self, inputs, training=None, mask=None):
            return 100 * super().call(inputs) + 20

    class Called(rb.Sequential):
        def __call__(self, inputs, **kwargs):
            return tf.sin(super().__call__(inputs, **kwargs))

    class Doubled(GRU):
        def call(self, sequences, initial_state=None, mask=None, training=None):
            return 2 * super().call(sequences, initial_state, mask, training)

    kind = {"call": InUnits, "dunder_call": Called}.get(form, rb.Sequential)
    model = kit.randomised(chain((Doubled if form == "layer" else GRU)(2, **SEQ), kind=kind))
    x = normal(2, 9, 3)
    assert_allclose(exported(kit, model, tmp_path)(x=x)[0], model(x), 1e-4, 1e-6)
    if form == "dunder_call":
        with pytest.raises(ValueError, match="Called"):
            exported(kit, model, tmp_path, streaming=True)
    else:
        exported(kit, model, tmp_path, streaming=True, verify=True)


class Unfaithful(layers.Layer):
    """Is traced as another function than it runs as."""

    def __init__(self, eager, traced):
        super().__init__()
        self.functions = eager, traced

    def call(self, x):
        return self.functions[not tf.executing_eagerly()](x)


def on_shape(axis, holds):
    return lambda x: x + tf.cast(holds(tf.shape(x)[axis]), x.dtype)


@pytest.mark.parametrize(
    "functions",
    [
        (lambda x: 1e-6 * x, lambda x: 0 * x),
        (tf.identity, lambda x: tf.clip_by_value(x, -10, 10)),
        (tf.identity, on_shape(1, lambda steps: steps > 50)),
        (tf.identity, on_shape(0, lambda batch_size: batch_size > 32)),
    ],
)
def test_a_fault_at_another_scale_or_size_is_caught(tmp_path, functions):
    with pytest.raises(rb.export.ExportError, match="differs from Keras"):
        rb.export.to_onnx(chain(Unfaithful(*functions)), tmp_path / "m.onnx")


def test_the_declared_length_is_tried(tmp_path):
    recent = layers.Lambda(lambda x: ops.sum(x[:, -99:] if (x.shape[1] or 0) > 99 else x, axis=1))
    with pytest.raises(rb.export.ExportError, match="200, 3"):
        rb.export.to_onnx(rb.Sequential([keras.Input((200, 3)), recent]), tmp_path / "m.onnx")


def test_samples_say_which_values_matter(tmp_path):
    model = chain(Unfaithful(tf.identity, tf.abs))
    assert rb.export.to_onnx(model, tmp_path / "m.onnx", samples=abs(normal(2, 4, 3))).error == 0


def test_small_probabilities_keep_their_digits(kit, tmp_path):
    rare = layers.Dense(1, "sigmoid", bias_initializer=keras.initializers.Constant(-16))
    model, x = chain(GRU(2), rare), normal(4, 5, 3)
    assert_allclose(exported(kit, model, tmp_path, verify=True)(x=x)[0], model(x), 1e-4)


def test_compressed_energies_and_their_largest(kit, tmp_path):
    given = keras.Input((None, 3), name="x")
    model = rb.Model(given, [ops.log1p(given), ops.argmax(given, axis=-1)])
    x = np.array([[[-0.0, 0, -0.5], [1e-9, 3e-6, -1e-4], [7, 1e30, np.inf]]], "float32")
    logarithms, places = exported(kit, model, tmp_path, samples=x[:, :2], verify=True)(x=x)
    assert_allclose(logarithms, np.log1p(x), 1e-6)
    assert_array_equal(places, [[1, 1, 2]])


@pytest.mark.parametrize(
    "make",
    [lambda: layers.Conv1D(1, 3, 6, "same"), lambda: layers.SeparableConv1D(1, 1, 4, "same")],
)
def test_a_stride_past_the_kernel_at_every_length(kit, tmp_path, make):
    model = kit.randomised(chain(make()))
    run = exported(kit, model, tmp_path)
    for x in (normal(1, steps, 3) for steps in range(90, 97)):
        assert_allclose(run(x=x)[0], model(x), atol=1e-5)


@pytest.mark.parametrize("dtype", ["int32", "int64", "float32"])
def test_negative_numbers_in_one_hot_and_division(kit, tmp_path, dtype):
    a, b = (keras.Input((None,), dtype=dtype, name=name) for name in "ab")
    hot = [ops.one_hot(ops.cast(a, "int32"), 4, axis=axis) for axis in (-1, 1)]
    model = rb.Model([a, b], [*hot, a // 3, a % -3, a // b, a % b])
    x, y = np.array([[-7, -6, -1, 0, 3, 4, 7]] * 2, dtype), np.array([[2] * 7, [-1] * 7], dtype)
    found = exported(kit, model, tmp_path, samples=[x, y])(a=x, b=y)
    for own, expected in zip(found, model([x, y]), strict=True):
        assert_array_equal(own, expected)
    assert_array_equal(found[2:], [x // 3, x % -3, x // y, x % y])


@pytest.mark.parametrize(
    "make", [lambda: Bidirectional(LSTM(2, **SEQ)), lambda: GRU(2), lambda: SRN(2, **SEQ)]
)
def test_an_unmasked_nan_comes_out_as_nan(kit, tmp_path, make):
    model, x = kit.randomised(chain(make())), normal(3, 6, 3)
    x[0, 3, 1] = np.nan
    assert_allclose(exported(kit, model, tmp_path)(x=x)[0], model(x), atol=1e-5)


CLIENT = """
import sys, numpy as np, onnxruntime
onnxruntime.set_default_logger_severity(4)
for path in sys.argv[1:]:
    session = onnxruntime.InferenceSession(path)
    for rows, steps, state_rows, value in [
        (0, 5, 0, 0), (2, 0, 2, 0), (0, 0, 0, 0), (2, 3, 1, 0), (2, 3, 0, 0), (2, 3, 2, np.nan)
    ]:
        feed = {}
        for x in session.get_inputs():
            sizes = {"batch": state_rows if "state" in x.name else rows, "time": steps}
            shape = [sizes.get(n, n) for n in x.shape]
            feed[x.name] = np.full(shape, value, "f") if "float" in x.type else np.zeros(shape, "i")
        try:
            shape = session.run(None, feed)[0].shape
        except Exception:
            shape = None
        if (rows, steps) == (0, 5):
            print(shape and shape[0])
"""


@pytest.mark.slow
def test_no_input_of_the_right_rank_kills_the_runtime(tmp_path):
    ids = keras.Input((None,), dtype="int32")
    models = [
        (chain(MaskNaN(), LSTM(2, **SEQ), GRU(2, **SEQ), SRN(2, **SEQ), TDNN(2, 1)), True),
        (chain(Bidirectional(LSTM(2))), False),
        (chain(NARX(1, 1, 1)), False),
        (rb.Model(ids, 7 // ids), False),
    ]
    paths = [
        rb.export.to_onnx(model, tmp_path / f"{i}.onnx", streaming=streaming, verify=False).path
        for i, (model, streaming) in enumerate(models)
    ]
    result = subprocess.run([sys.executable, "-c", CLIENT, *paths], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.split()[1] == "0"  # An error will do for the others.


def test_labels_as_text(tmp_path):
    x, words = keras.Input((None, 3), name="x"), ["calm", "gusty", "storm"]
    label = layers.StringLookup(vocabulary=words, invert=True, num_oov_indices=0, name="label")
    model = rb.Model(x, label(ops.argmax(TDNN(3, 1)(x), axis=-1)))
    rb.export.to_saved_model(model, tmp_path / "m")
    loaded, x = tf.saved_model.load(tmp_path / "m"), normal(2, 5, 3)
    assert_array_equal(loaded.signatures["serving_default"](x=x)["label"], model(x))


def test_an_untrained_stock_model_streams(kit, tmp_path):
    model = chain(layers.GRU(2, name="gru"), kind=keras.Sequential)
    assert "state_gru_h" in kit.unverified_onnx(model, tmp_path / "m.onnx", streaming=True).inputs


def test_a_stride_past_the_kernel_keeps_the_size_of_a_fixed_axis(kit, tmp_path):
    parts = [layers.Conv2D(2, 2, 3, "same"), layers.TimeDistributed(layers.Flatten()), GRU(2)]
    model = kit.randomised(rb.Sequential([keras.Input((None, 7, 1), name="x"), *parts]))
    x = normal(2, 10, 7, 1)
    assert_allclose(exported(kit, model, tmp_path)(x=x)[0], model(x), atol=1e-5)
