"""A file gives on a padded batch what stock Keras gives on each sequence alone."""

import keras
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from keras import layers as K
from reference.padded import KEEPING, MASK, RESIZING, SUMMARIES, model_of, without_masker
from reference.tools import assert_close, hide, normal, randomise

import keras_rnnbook as rb

PARTS = KEEPING | RESIZING | SUMMARIES
X = normal(*MASK.shape, 3, dtype="float32")
MODELS = [
    ("centred stride", "bidirectional", "largest"),
    ("valid convolution", "stock lstm", "maximum", "lstm"),
    ("down and up", "centred average of three", "attention pooling"),
    ("own block", "differences", "self-attention", "last step"),
    ("own positions", "transposed convolution", "average"),
    ("own statistics", "lstm"),
]
CAUSAL = "valid convolution", "gru", "maximum", "dense"


def by_onnx(model, x, folder):
    rb.export.to_onnx(model, folder / "m.onnx", verify=False)
    session = onnxruntime.InferenceSession(folder / "m.onnx")
    return session.run(None, {session.get_inputs()[0].name: x})[0]


def by_saved_model(model, x, folder):
    rb.export.to_saved_model(model, folder / "m")
    (y,) = tf.saved_model.load(folder / "m").signatures["serving_default"](tf.constant(x)).values()
    return y


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("run", "names"),
    # A SavedModel holds the very operations that Keras runs, so two models are enough for it.
    [(by_onnx, names) for names in MODELS] + [(by_saved_model, names) for names in MODELS[::3]],
    ids=lambda x: ", ".join(x) if isinstance(x, tuple) else x.__name__,
)
def test_whole_sequences(run, names, tmp_path):
    model = model_of(*map(PARTS.get, names))
    stock = without_masker(model)
    expected = [stock(x[valid][None]) for x, valid in zip(X, MASK, strict=True)]
    assert_close(run(model, hide(X, MASK), tmp_path), np.concatenate(expected), 1e-4)


@pytest.mark.slow
def test_a_streaming_file_skips_whole_hops_and_fails_on_a_split_one(tmp_path):
    model = model_of(PARTS["causal stride"], PARTS["lstm"])
    rb.export.to_onnx(model, tmp_path / "m.onnx", streaming=True)
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    first, *state_inputs = session.get_inputs()
    state = {x.name: np.zeros((1, x.shape[1]), "float32") for x in state_inputs}
    x = X[:1, :12].copy()
    x[:, 2:6] = np.nan
    expected = without_masker(model)(np.delete(x, np.s_[2:6], axis=1))
    assert_close(session.run(None, {first.name: x} | state)[0], expected)
    with pytest.raises(Exception, match="whole_hops_of_2_steps"):
        session.run(None, {first.name: x[:, 1:-1]} | state)


@pytest.mark.slow
@pytest.mark.parametrize("export", [rb.export.to_saved_model, rb.export.to_litert])
def test_the_check_of_a_streaming_file_covers_a_warm_up_under_padding(export, tmp_path):
    report = export(model_of(*map(PARTS.get, CAUSAL)), tmp_path / "m")
    assert report.error < 1e-5


def test_a_mask_from_an_embedding_with_unpadded_samples(tmp_path):
    layers = K.Embedding(7, 3, mask_zero=True), K.Conv1D(2, 3, padding="same"), rb.layers.GRU(2)
    model = randomise(rb.Sequential([keras.Input((None,), dtype="int32", name="x"), *layers]))
    rb.export.to_onnx(model, tmp_path / "m.onnx", samples=np.int32([[1, 2, 3, 4]]))
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    (found,) = session.run(None, {"x": np.int32([[0, 3, 4, 0, 5, 0]])})
    assert_close(found, model(np.int32([[3, 4, 5]])))
