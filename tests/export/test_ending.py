"""The files of a model that looks ahead are told of the end, and then give the whole sequence."""

import json

import keras
import numpy as np
import onnx
import pytest
from reference import c_program
from reference.fronts import model_on
from reference.random_graphs import random_model
from reference.tools import assert_close, normal

import keras_rnnbook as rb

X = normal(1, 12, 4, dtype="float32")


def test_an_onnx_file_goes_on_from_a_stream_and_ends_it(kit, tmp_path):
    model, path = model_on("unet"), tmp_path / "model.onnx"
    kit.unverified_onnx(model, path, streaming=True)
    (entry,) = [x.value for x in onnx.load(path).metadata_props if x.key == "keras_rnnbook"]
    stream = rb.Stream(model)
    first = stream(X[:, :8])
    state = {f"state_{name}": x for name, x in stream.state.items()}
    state |= {"state_ending": np.float32([[1]]), "state_steps_left": np.float32([[4]])}
    rest = np.pad(X[:, 8:], [(0, 0), (0, json.loads(entry)["tail"]), (0, 0)])
    assert_close(np.hstack([first, kit.run(path, x=rest, **state)["y"]]), model(X))
    with pytest.raises(Exception, match=r"multiple.of.2"):
        kit.run(path, x=rest, **state | {"state_steps_left": np.float32([[3]])})


_MAIN = """\
#include <stdio.h>
#include "model.h"

int main(void) {
  static model_state state;
  float y[MODEL_OUTPUT_Y_SIZE];
  model_reset(&state);
  for (int t = 0; t < 12 + MODEL_TAIL; t += MODEL_HOP) {
    float x[MODEL_INPUT_X_SIZE] = {0};
    if (t == 12) model_end(&state, 0);
    if (t < 12 && !fread(x, sizeof x, 1, stdin)) return 1;
    if (model_step(&state, x, y)) return 2;
    fwrite(y, sizeof y, 1, stdout);
  }
  return 0;
}
"""


@c_program.needs_gcc
def test_a_c_program_ends_its_stream(tmp_path):
    model = model_on("unet")
    rb.export.to_c(model, tmp_path / "model", verify=False)
    program = c_program.build(tmp_path, _MAIN, tmp_path / "model.c")
    y = np.frombuffer(c_program.run(program, stdin=X.tobytes()), "float32").reshape(1, -1, 2)
    assert_close(y, np.pad(model(X), [(0, 0), (3, 1), (0, 0)]))


@pytest.mark.slow
def test_a_native_stream_takes_any_chunks_and_is_flushed():
    model = model_on("unet")
    stream = rb.Stream(model, native=True)
    parts = [stream(x) for x in np.split(X, [2, 5, 6, 10], axis=1)]
    assert_close(np.hstack([*parts, stream.flush()]), model(X))


EXPORTERS = {
    "m.onnx": lambda model, path: rb.export.to_onnx(model, path, streaming=True),
    "m.tflite": rb.export.to_litert,
    "m": rb.export.to_c,
    "served": rb.export.to_saved_model,
}


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "name"), list(enumerate([*EXPORTERS] * 2, start=200)))
def test_random_graphs_export_with_their_state(tmp_path, seed, name):
    model = random_model(seed, front=rb.layers.MaskNaN() if seed > 203 else lambda x: x)
    report = EXPORTERS[name](model, tmp_path / name)
    assert "state_y_h" in report.inputs or "step" in report.signatures or report.streaming
    assert report.error < 1e-5


@pytest.mark.slow
def test_a_file_that_learns_holds_its_targets_too(tmp_path):
    model = model_on("centred")
    model.compile(keras.optimizers.SGD(0.05), "mse", gradient="rtrl")
    learner = rb.OnlineLearner(model)
    learner.learn(X, normal(1, 12, 2))
    report = rb.export.to_onnx(learner, tmp_path / "learner.onnx")
    assert "state_learner_early_targets_0" in report.inputs
    assert report.error < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("name", ["m.tflite", "m"])
def test_int8_is_calibrated_on_lengths_at_which_the_stream_can_end(kit, tmp_path, name):
    stack = keras.layers.Conv1D(4, 3, 2, "same"), rb.layers.TDNN(2, 1)
    model = kit.randomised(rb.Sequential([keras.Input((9, 4)), *stack]))
    report = EXPORTERS[name](model, tmp_path / name, quantize="int8", samples=X[:, :9])
    assert report.streaming
    assert report.error < 0.05


@pytest.mark.slow
def test_the_zeros_past_the_end_make_no_unknown_id(kit, tmp_path):
    ids = keras.Input((None,), dtype="int32")
    y = keras.layers.Conv1D(2, 3, padding="same")(keras.layers.Embedding(5, 3)(ids - 1))
    model, samples = kit.randomised(rb.Model(ids, y)), np.array([[1, 5, 2, 3]], "int32")
    assert (
        rb.export.to_onnx(model, tmp_path / "m.onnx", streaming=True, samples=samples).error < 1e-5
    )


def skip_around_unpadded_windows():
    """One channel makes Keras add the branches as a bias. It takes only lengths of 4n + 2."""
    x = keras.Input((None, 1), name="x")
    outer = keras.layers.Conv1D(1, 4, 2)(x)
    inner = keras.layers.Conv1DTranspose(1, 4, 2)(keras.layers.Conv1D(2, 4, 2)(outer))
    return keras.Model(x, keras.layers.Conv1DTranspose(1, 4, 2)(inner + outer))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["m", "served"])
def test_a_skip_connection_that_fits_only_some_lengths(kit, tmp_path, name):
    model = kit.randomised(skip_around_unpadded_windows())
    assert EXPORTERS[name](model, tmp_path / name).error < 1e-5
