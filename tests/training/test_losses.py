"""The loss is the one compiled, and padding changes neither it nor its gradient."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from reference.tools import MASK, hide
from training.support import (
    assert_close,
    chain,
    exact_gradient,
    gradient,
    normal,
    randomised,
    regressor,
)

import keras_rnnbook as rb
from keras_rnnbook.layers import SRN, TDNN, MaskNaN

pytestmark = pytest.mark.usefixtures("float64")
SEQ = {"return_sequences": True}


def data(width=1):
    return normal(*MASK.shape, 2), normal(*MASK.shape, width)


def padded(x):
    return np.insert(x, [0, 3, 7, 7], np.nan, axis=1)


def logarithmic():
    x, point = keras.Input((None, 2)), keras.Input((1,))
    h = layers.Dense(2)(ops.log(x - 2)) + layers.Dense(2)(ops.log(point))[:, None]
    return randomised(rb.Model([x, point], SRN(1, **SEQ)(h) + layers.Dense(1)(h)))


@pytest.mark.slow
def test_the_librarys_own_padding_stays_in_the_models_domain():
    model, (x, y) = logarithmic(), data()
    x = [3 + abs(x), 1 + abs(normal(5, 1))]
    assert_close(gradient(model, rb.RTRL(block=3), x, y)[0], exact_gradient(model, x, y)[0])
    losses = rb.levenberg_marquardt(model, x, y, iterations=2, verbose=False)["loss"]
    assert losses[-1] == pytest.approx(np.mean((model(x) - y) ** 2))


@pytest.mark.slow
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_learners_masked_steps_stay_in_it_too():
    whole, gapped, (x, y) = logarithmic(), logarithmic(), data()
    x, point = 3 + abs(x), 1 + abs(normal(5, 1))
    whole.compile(keras.optimizers.SGD(0.1), "mse", gradient=rb.RTRL(7))
    gapped.compile(keras.optimizers.SGD(0.1), "mse", gradient=rb.RTRL(11))
    expected = rb.OnlineLearner(whole).learn([x, point], y)
    mask = ~np.isnan(padded(x)).any(-1)
    found = rb.OnlineLearner(gapped).learn([np.nan_to_num(padded(x)), point], padded(y), mask)
    assert_close([found[:, mask[0]], *gapped.get_weights()], [expected, *whole.get_weights()])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("masking", "method"), [(MaskNaN, rb.RTRL(block=1)), (layers.Masking, "bptt")]
)
def test_and_so_do_the_steps_that_the_model_masks(masking, method):
    def network():
        log = layers.Activation(ops.log)
        log.per_step = True
        return regressor(masking(), log, layers.Dense(2))

    x, y = 1 + abs(data()[0]), data()[1]
    gapped = padded(x) if masking is MaskNaN else np.nan_to_num(padded(x))
    expected = exact_gradient(network(), x, y)[0]
    assert_close(gradient(network(), method, gapped, padded(y))[0], expected)


def test_zeros_that_a_model_reads_stay():
    model, x = chain(MaskNaN(), layers.Conv1D(1, 2, padding="causal")), hide(data()[0])
    before = model(x)
    model.compile("sgd", "mse")
    assert_close([model(x)], [before], 0)


def roughness(y):
    return ops.mean((y[:, 1:] - y[:, :-1]) ** 2)


PENALISED = {
    "recurrent": lambda penalty: SRN(2, activity_regularizer=penalty, **SEQ),
    "stock": lambda penalty: layers.Dense(2, activity_regularizer=penalty),
}


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    ("layer", "penalty", "method"),
    [
        ("stock", "l2", "bptt"),
        ("recurrent", roughness, "bptt"),
        ("stock", roughness, "bptt"),
        ("stock", "l2", "rtrl"),
        ("recurrent", "l2", rb.BPTT(truncate=11)),
    ],
)
def test_an_activity_regulariser_skips_masked_steps(layer, penalty, method):
    (x, y), make = data(), PENALISED[layer]
    plain = randomised(keras.Sequential([keras.Input((None, 2)), make(penalty), layers.Dense(1)]))
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((plain(x) - y) ** 2) + sum(plain.losses)
    moves, logs = gradient(
        chain(MaskNaN(), make(penalty), layers.Dense(1)), method, padded(x), padded(y)
    )
    assert_close([logs["loss"], *moves], [loss, *tape.gradient(loss, plain.weights)], 1e-7)


def masked_dense():
    """A model for the tests of a loss, which need no recurrence. One would be slow to compile."""
    return chain(MaskNaN(), layers.Dense(1, "tanh"), layers.Dense(1))


def rows_of(x):
    return [row[valid] for row, valid in zip(np.asarray(x), MASK, strict=True) if valid.any()]


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (
            lambda y, p: ops.mean((y - p) ** 2, axis=1),
            lambda d: np.mean([np.mean(e**2) for e in d]),
        ),
        (
            lambda y, p: ops.max(abs(y - p), axis=(1, 2)),
            lambda d: np.mean([abs(e).max() for e in d]),
        ),
        (
            lambda y, p: ops.sqrt(ops.mean((y - p) ** 2)),
            lambda d: np.mean(np.vstack(d) ** 2) ** 0.5,
        ),
        (
            lambda y, p: ops.cumsum(y - p, axis=1)[..., 0] ** 2,
            lambda d: np.mean(np.hstack([np.cumsum(e) ** 2 for e in d])),
        ),
    ],
)
def test_a_loss_that_looks_across_steps_sees_no_padding(loss, expected):
    model, (x, y) = masked_dense(), data()
    errors = rows_of(y - model(hide(x)))
    moves, logs = gradient(model, "bptt", hide(x), hide(y), loss=loss)
    assert logs["loss"] == pytest.approx(expected(errors))
    step = 1e-6
    ahead, behind = (expected([e - h for e in errors]) for h in (step, -step))
    assert moves[-1] == pytest.approx((ahead - behind) / 2 / step)


def by_position(weigh):
    def loss(y, p):
        steps = ops.shape(p)[1]
        return (y - p)[..., 0] ** 2 * ops.cast(weigh(ops.arange(steps), steps), p.dtype)

    return loss


POSITIONS = {
    "warm_up": lambda t, steps: t >= 20,
    "last_steps": lambda t, steps: t >= steps - 20,
    "every_fourth": lambda t, steps: t % 4 == 0,
}


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    ("name", "jit"), [*((name, False) for name in POSITIONS), ("warm_up", True)]
)
def test_a_loss_that_numbers_the_steps_counts_no_padding(name, jit):
    model, x, y = masked_dense(), normal(2, 30, 2), normal(2, 30, 1)
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(x) - y)[..., 0] ** 2 * POSITIONS[name](np.arange(30), 30))
    x, y = (np.insert(z, [0, 0, 9, 30, 30], np.nan, axis=1) for z in (x, y))
    weights = np.isfinite(y[..., 0]) * 1.0 if jit else None
    moves, logs = gradient(
        model, "bptt", x, y, weights, by_position(POSITIONS[name]), jit_compile=jit
    )
    assert_close([logs["loss"], *moves], [loss, *tape.gradient(loss, model.weights)], 1e-7)


@pytest.mark.parametrize("weigh", [*POSITIONS.values(), lambda t, steps: t < 5000])
def test_and_is_refused_piece_by_piece(weigh):
    with pytest.raises(ValueError, match="by their position"):
        gradient(chain(layers.Dense(1)), rb.BPTT(3), *data(), loss=by_position(weigh))


@pytest.mark.parametrize("axis", [None, 2])
def test_a_loss_that_skips_some_targets_weighs_the_rest_alike(axis):
    def loss(y, p):
        kept = ops.cast(y != 0, p.dtype)
        return ops.mean(kept * (y - p) ** 2, axis) / ops.mean(kept)

    model, (x, y) = masked_dense(), data()
    y[0, 1:] = y[4, :2] = 0
    expected = np.mean((y - model(hide(x)).numpy())[MASK & (y[..., 0] != 0)] ** 2)
    assert gradient(model, "bptt", hide(x), hide(y), loss=loss)[1]["loss"] == pytest.approx(
        expected
    )


def test_a_metric_that_ignores_weights_sees_no_padding():
    class Unweighted(keras.metrics.Mean):
        def update_state(self, y_true, y_pred, sample_weight=None):
            super().update_state(abs(y_true - y_pred))

    model, (x, y) = masked_dense(), data()
    logs = gradient(model, "bptt", hide(x), y, metrics=[Unweighted("own")])[1]
    assert logs["own"] == pytest.approx(np.mean(abs(y - model(hide(x)).numpy())[MASK]))


def test_one_that_mixes_rows_and_steps_is_refused_on_masked_outputs():
    model, (x, y) = masked_dense(), data()
    model.compile("sgd", lambda y, p: ops.max(ops.mean(y - p, axis=0)) * ops.std(p[:, 0]))
    with pytest.raises(ValueError, match="one value for each step"):
        model.evaluate(hide(x), y, verbose=0)


def test_a_loss_with_weights_for_fixed_steps_still_drops_missing_ones():
    weights, (x, y) = np.arange(1.0, 8), data()
    model = chain(TDNN(1, 1), shape=(7, 2))
    model.compile("sgd", lambda y, p: (y - p)[..., 0] ** 2 * weights)
    expected = np.nanmean((hide(y) - model(x))[..., 0] ** 2 * weights)
    assert model.evaluate(x, hide(y), verbose=0) == pytest.approx(expected)


class Tripled(keras.losses.MeanSquaredError):
    def __call__(self, y_true, y_pred, sample_weight=None):
        return 3 * super().__call__(y_true, y_pred, sample_weight)


class Rooted(keras.losses.MeanSquaredError):
    def __call__(self, y_true, y_pred, sample_weight=None):
        return ops.sqrt(super().__call__(y_true, y_pred, sample_weight))


@pytest.mark.slow
def test_a_loss_that_overrides_dunder_call():
    model, (x, y) = masked_dense(), data()
    mse = np.mean(np.vstack(rows_of(y - model(hide(x)))) ** 2)
    for loss, method, expected in (Tripled(), "rtrl", 3 * mse), (Rooted(), "bptt", mse**0.5):
        assert gradient(model, method, hide(x), y, loss=loss)[1]["loss"] == pytest.approx(expected)
    with pytest.raises(ValueError, match="splits over time"):
        gradient(model, "rtrl", hide(x), y, loss=Rooted())


@pytest.mark.slow_after(5)
@pytest.mark.parametrize("form", ["arrays", "one_hot", "dataset", "batch", "subclass", "rtrl"])
def test_class_weights_hold_at_every_step(form):
    class Tagger(rb.Model):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def call(self, x):
            return self.inner(x)

    x, labels = hide(data()[0]), np.random.default_rng(0).integers(0, 3, MASK.shape)
    model, table = chain(MaskNaN(), layers.Dense(3, "softmax")), {0: 0.5, 2: 4.0}
    each = -np.log(np.take_along_axis(model(x).numpy(), labels[..., None], 2)[..., 0])
    model = Tagger(model) if form == "subclass" else model
    loss = "categorical_crossentropy" if form == "one_hot" else "sparse_categorical_crossentropy"
    model.compile(keras.optimizers.SGD(0.0), loss, gradient="rtrl" if form == "rtrl" else "bptt")
    given = x, np.eye(3)[labels] if form == "one_hot" else labels
    given = [tf.data.Dataset.from_tensors(given)] if form == "dataset" else given
    if form == "batch":
        found = model.train_on_batch(*given, class_weight=table)
    else:
        (found,) = model.fit(*given, class_weight=table, verbose=0).history["loss"]
    assert found == pytest.approx(np.mean((each * np.array([0.5, 1, 4])[labels])[MASK]))
    if form == "arrays":
        assert model.fit(*given, verbose=0).history["loss"][0] == pytest.approx(each[MASK].mean())


def gapped_targets():
    y = 1 / (1 + np.exp(-data(3)[1]))
    return np.where(np.random.default_rng(0).random(y.shape) < 0.4, np.nan, y)


@pytest.mark.parametrize(
    ("loss", "each", "method"),
    [
        ("mse", lambda y, p: (y - p) ** 2, "bptt"),
        ("mae", lambda y, p: abs(y - p), rb.BPTT(truncate=7)),
        ("poisson", lambda y, p: p - y * tf.math.log(p + 1e-7), "bptt"),
        ("bce", lambda y, p: -y * tf.math.log(p) - (1 - y) * tf.math.log(1 - p), "bptt"),
        (lambda y, p: (y - p) ** 2 * [1, 2, 3], lambda y, p: (y - p) ** 2 * [1, 2, 3], "bptt"),
    ],
)
@pytest.mark.filterwarnings("error:.*missing")
def test_a_missing_value_drops_itself_alone(loss, each, method):
    model, x, y = (
        chain(MaskNaN(), layers.Dense(3, "sigmoid")),
        data()[0],
        gapped_targets(),
    )
    given = ~np.isnan(y) & MASK[..., None]
    with tf.GradientTape() as tape:
        p = model(hide(x))
        expected = tf.reduce_mean(each(np.nan_to_num(y), p)[given])
    moves, logs = gradient(model, method, hide(x), y, loss=loss, missing="value", metrics=["mae"])
    assert_close([logs["loss"], *moves], [expected, *tape.gradient(expected, model.weights)], 1e-7)
    assert logs["mae"] == pytest.approx(np.mean(abs(y - p.numpy())[given]))


def test_the_learner_and_a_saved_model_keep_the_choice(tmp_path):
    model, x, y = chain(TDNN(3, 1)), data()[0], gapped_targets()
    moves, _ = gradient(model, rb.BPTT(7), x, y, missing="value")
    model.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    rb.OnlineLearner(loaded).learn(x, y)
    assert_close(
        [a - b for a, b in zip(model.get_weights(), loaded.get_weights(), strict=True)], moves
    )


@pytest.mark.parametrize("use", ["fit", "evaluate", "truncated", "learn", "softmax"])
def test_it_says_what_a_dropped_step_takes_along(use):
    model, x, y = chain(layers.Dense(3, "softmax")), data()[0], gapped_targets()
    count = np.sum(~np.isnan(y) & np.isnan(y).any(-1, keepdims=True))
    options = {"gradient": rb.BPTT(7)} if use in ("truncated", "learn") else {}
    if use == "softmax":
        options = {"loss": "categorical_crossentropy", "missing": "value"}
    model.compile("sgd", **{"loss": "mse", "missing": "step"} | options)
    with pytest.warns(UserWarning, match=f"^{count} measured.*missing") as caught:
        if use == "learn":
            rb.OnlineLearner(model, guard=False).learn(x, y)
        else:
            (model.evaluate if use == "evaluate" else model.fit)(x, y, verbose=0)
    assert caught.pop(UserWarning).filename == __file__


@pytest.mark.filterwarnings("error:.*missing")
def test_whole_missing_steps_give_no_warning():
    model, (x, y) = chain(layers.Dense(3)), data(3)
    model.compile("sgd", "mse")
    assert model.evaluate(x, hide(y), verbose=0) == pytest.approx(
        np.nanmean((hide(y) - model(x)) ** 2)
    )
    with pytest.raises(ValueError, match="missing='row'"):
        model.compile("sgd", "mse", missing="row")
