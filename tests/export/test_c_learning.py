"""What `to_c` writes for a learner, in a C program under the sanitisers, against its `learn`."""

import copy

import keras
import numpy as np
import pytest
from keras import layers, optimizers
from reference import c_program, user_cells
from reference.c_program import Device
from reference.tools import normal, randomise

import keras_rnnbook as rb
from keras_rnnbook.export import command, limits
from keras_rnnbook.export.c.library import Status

pytestmark = [
    c_program.needs_gcc,
    pytest.mark.filterwarnings("ignore:.*The learner goes on:RuntimeWarning"),
]

SEQUENCES = {"return_sequences": True}


def learner_of(*stack, optimizer="adam", loss="mse", gradient="rtrl", ids=False, **options):
    first = keras.Input((None,), dtype="int32") if ids else keras.Input((None, 2))
    model = randomise(rb.Sequential([first, *stack]))
    model.compile(optimizer, loss, gradient=gradient)
    return rb.OnlineLearner(model, **options)


def feed(steps, rows=1):
    x = normal(rows, steps, 2, dtype="float32")
    y = np.roll(x[..., :1], 1, 1) - x[..., 1:] / 2
    y[:, 4::9] = np.nan
    return x, y


def assert_close(actual, expected, tolerance=1e-4):
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(actual, expected, 0, tolerance * abs(expected).max())


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A learner in the middle of its stream, its program, and a way to put it back there."""
    stack = rb.layers.SRN(8, **SEQUENCES), layers.Dense(1)
    learner = learner_of(*stack, optimizer=optimizers.Adam(0.01, clipnorm=0.5))
    learner.learn(*feed(10))
    report = rb.export.to_c(learner, tmp_path_factory.mktemp("c") / "learner", verify=False)
    stored = learner.__reduce__()[2]

    def as_exported():
        learner.__setstate__(stored)
        return learner

    return as_exported, Device(report)


def test_it_learns_across_a_restart_and_comes_back(exported):
    (as_exported, device), (x, y) = exported, feed(240)
    frozen, expected = as_exported().predict(x), as_exported().learn(x, y)
    assert abs(expected - frozen).max() > 0.3

    first = device(x[:, :100], y[:, :100])
    second = device(x[:, 100:200], y[:, 100:200], stored=first.states[-1])
    assert not any(first.statuses + second.statuses)
    whole_struct = second.states[-1].ljust(device.report.footprint.state)
    for stored in second.states[-1], bytearray(whole_struct):
        rb.export.load_state(home := as_exported(), stored)
        parts = first.joined(), second.joined(), home.learn(x[:, 200:], y[:, 200:])
        assert_close(np.hstack(parts), expected)


def test_an_old_state_does_not_replace_the_weights_of_a_new_export(exported, tmp_path):
    (as_exported, old), (x, y) = exported, feed(20)
    stored = old(x, y).states[-1]
    learner = as_exported()
    learner.model.set_weights([w / 2 for w in learner.model.get_weights()])
    run = Device(rb.export.to_c(learner, tmp_path / "learner", verify=False))(x, y, stored=stored)
    assert run.statuses[0] == Status.BAD_STATE
    assert_close(run.joined(), learner.learn(x, y))


def test_bytes_that_are_no_state_change_nothing(exported):
    as_exported, device = exported
    learner, good = as_exported(), device(*feed(3)).states[-1]
    unchanged = learner.__reduce__()[2]
    for stored, message in [
        (b"", "0 bytes"),
        (good[:-1], "whole stored state"),
        (b"four" + good[4:], "whole stored state"),
        (good[:4] + np.uint32(2).tobytes() + good[8:], "whole stored state"),
        (good[:4] + b"\xff" * 4 + good[8:], "whole stored state"),
        (good[:400] + b"\xff" * 8 + good[408:], "finite"),
    ]:
        with pytest.raises(ValueError, match=message):
            rb.export.load_state(learner, stored)
    np.testing.assert_equal(learner.__reduce__()[2], unchanged)


def test_a_state_that_is_too_large_is_refused(exported, monkeypatch, tmp_path):
    as_exported, device = exported
    monkeypatch.setattr(limits, "MAX_C_STATE_BYTES", device.macros["STORED_SIZE"] // 2)
    with pytest.raises(ValueError, match="of state for C code"):
        rb.export.to_c(as_exported(), tmp_path / "a")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_rough_feed_on_two_rows(tmp_path):
    """Late targets, raw units and faults; each hand-over falls inside a window."""
    options = {"update_every": 3, "delay": 2, "standardize": True, "guard": True}
    stack = rb.layers.GRU(3, **SEQUENCES), layers.Dense(1)
    learner = learner_of(*stack, optimizer=optimizers.RMSprop(0.003, momentum=0.5), **options)
    x, y = feed(700, rows=2)
    x, y = 300 + 20 * x, 7 + y
    x[0, 50], x[1, 60, 0], x[0, 400, 1], y[1, 420], y[0, 430] = np.nan, np.nan, 1e6, -9999, np.inf
    run = Device(rb.export.to_c(learner, tmp_path / "a", rows=2))(x[:, :661], y[:, :661])
    assert not any(run.statuses)
    expected = copy.deepcopy(learner).learn(x, y)
    rb.export.load_state(learner, run.states[-1])
    assert_close(np.hstack([run.joined(), learner.learn(x[:, 661:], y[:, 661:])]), expected)


CASES = {
    "snap1 on a stack": lambda: learner_of(
        rb.layers.MaskNaN(),
        rb.layers.LSTM(3, **SEQUENCES),
        rb.layers.MinGRU(1, **SEQUENCES),
        optimizer=optimizers.SGD(0.02, momentum=0.9, clipvalue=0.1),
        gradient="snap1",
    ),
    "a convolution and a user's cell": lambda: learner_of(
        layers.Conv1D(2, 2, padding="causal", dilation_rate=2, activation="gelu"),
        rb.layers.RNN(user_cells.OscillatorCell(1), **SEQUENCES),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_other_models_and_optimisers(name, tmp_path):
    learner, (x, y) = CASES[name](), feed(230)
    x[:, 20:23] = np.nan
    run = Device(rb.export.to_c(learner, tmp_path / "a", verify=False))(x, y)
    assert_close(run.joined(), learner.learn(x, y))


@pytest.mark.slow
def test_an_unknown_id_or_class_teaches_nothing(float64, tmp_path):
    stack = layers.Embedding(5, 2), rb.layers.SRN(3, **SEQUENCES), layers.Dense(3, "softmax")
    learner = learner_of(*stack, loss="sparse_categorical_crossentropy", ids=True)
    device = Device(rb.export.to_c(learner, tmp_path / "a", verify=False))
    random = np.random.default_rng(0)
    x, y = random.integers(0, 5, (1, 60), "int32"), random.integers(0, 3, (1, 60)).astype(float)
    x[0, 10], x[0, 11], y[0, 12], y[0, 13], y[0, 20] = 5, -1, 3, -1e30, np.nan
    run = device(x, y)
    statuses = [device.macros[name] for name in ("BAD_ID", "BAD_ID", "BAD_CLASS", "BAD_CLASS")]
    assert run.statuses[11:15] == statuses and set(run.states[10:15]) == {run.states[10]}
    actual, x, y = (np.delete(a, range(10, 14), axis=1) for a in (run.joined(), x, y))
    assert_close(actual, learner.learn(x, y), 1e-9)


@pytest.mark.slow
def test_the_command_takes_a_saved_learner(tmp_path):
    learner_of(rb.layers.SRN(1, **SEQUENCES)).save(saved := tmp_path / "learner.npz")
    assert command.main([str(saved), str(tmp_path / "a.c"), "--rows=2", "--no-verify"]) == 0
    header = (tmp_path / "a.h").read_text()
    assert "predicts and then learns" in header and "A_INPUT_TARGET_SIZE 2\n" in header
