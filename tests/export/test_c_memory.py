"""A learner in C updates its state in place, and needs little RAM besides."""

import re
import subprocess

import keras
import numpy as np
import pytest
from reference.tools import assert_close

import keras_rnnbook as rb
from keras_rnnbook.export.c.compiled import FLAGS, find_compiler

REFUSED_STEPS = """\
#include "learner.c"

static learner_state state, before;

int main(void) {
  const float x[4] = {0.5f, -1.0f, 0.25f, 2.0f}, known = 1.0f, unknown = 3.0f;
  float y[3];
  learner_reset(&state);
  for (int i = 0; i < 9; ++i) {
    before = state;
    if (learner_step(&state, x, &unknown, y) != LEARNER_BAD_CLASS) return 1;
    if (memcmp(&before, &state, LEARNER_STORED_SIZE)) return 2;
    if (learner_step(&state, x, &known, y) != LEARNER_OK) return 3;
  }
  return 0;
}
"""


def make_learner(layers, gradient="rtrl", loss="mse", **options):
    model = rb.Sequential([keras.Input((None, 4)), *layers])
    model.compile("adam", loss, gradient=gradient)
    return rb.OnlineLearner(model, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "units", "gradient", "update_every"),
    [
        ("LSTM", 16, "rtrl", 1),
        ("GRU", 16, "rtrl", 1),
        ("MinGRU", 256, "rtrl", 1),
        ("GRU", 64, "snap1", 1),
        ("LSTM", 16, "rtrl", 4),
        ("LSTM", 32, "snap1", 4),
    ],
)
def test_ram_is_mostly_weights_optimiser_and_influence(
    kind, units, gradient, update_every, tmp_path
):
    layer = getattr(rb.layers, kind)(units, return_sequences=True)
    learner = make_learner([layer, keras.layers.Dense(1)], gradient, update_every=update_every)
    x = np.random.default_rng(0).normal(size=(1, 6, 4)).astype("float32")
    learner.learn(x, x[..., :1])
    report = rb.export.to_c(learner, tmp_path / "learner")

    members = r"float state_(?:weights|optimizer|carry_influence)_\d+\[(\d+)\]"
    needed = 4 * sum(map(int, re.findall(members, (tmp_path / "learner.h").read_text())))
    assert needed < report.footprint.ram <= 1.5 * needed
    assert report.error <= 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("update_every", [1, 4])
def test_a_refused_step_leaves_the_state_as_it_was(update_every, tmp_path):
    layers = [rb.layers.GRU(8, return_sequences=True), keras.layers.Dense(3, "softmax")]
    loss = "sparse_categorical_crossentropy"
    learner = make_learner(layers, loss=loss, update_every=update_every)
    rb.export.to_c(learner, tmp_path / "learner", verify=False)
    (tmp_path / "main.c").write_text(REFUSED_STEPS)
    command = [*find_compiler(), *FLAGS, "main.c", "-o", "main", "-lm"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert subprocess.run([tmp_path / "main"]).returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize("delay", [0, 2])
def test_skipping_an_empty_window_is_the_same_as_undoing_it(delay):
    """Single hops skip it, so that the old influence need not be kept. Longer chunks undo it."""

    def run(chunk_length):
        keras.utils.set_random_seed(0)
        layers = [rb.layers.GRU(3, return_sequences=True, name="gru"), keras.layers.Dense(1)]
        learner = make_learner(layers, update_every=3, delay=delay)
        starts = range(0, x.shape[1], chunk_length)
        chunks = [np.s_[:, i : i + chunk_length] for i in starts]
        outputs = [learner.learn(x[i], x[i][..., :1], mask=mask[i]) for i in chunks]
        return np.concatenate(outputs, axis=1), learner.state

    x = np.random.default_rng(0).normal(size=(1, 18, 4)).astype("float32")
    mask = np.ones((1, 18), bool)
    mask[:, 5:13] = False
    assert_close(run(1), run(18))
