"""`fit` behaves as in Keras, whatever the method."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from training import by_hand
from training.support import assert_close, chain, gradient, normal, randomised, regressor

import keras_rnnbook as rb

RTRL = rb.RTRL(block=1)


def stock_copy(model, **options):
    srn = layers.SimpleRNN(3, return_sequences=True, **options)
    stock = keras.Sequential([keras.Input(batch_shape=model.inputs[0].shape), srn, layers.Dense(1)])
    stock.set_weights(model.get_weights())
    return stock


def same_as_stock(train, model, stock, method):
    assert_close(train(model, gradient=method), train(stock), 1e-5)
    assert_close(model.get_weights(), stock.get_weights(), 1e-5)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("method", ["bptt", RTRL])
def test_callbacks_metrics_validation_weights_and_a_short_last_batch(method):
    data = (normal(7, 4, 2), normal(7, 4, 1), abs(normal(7, 4)))
    data = tf.data.Dataset.from_tensor_slices(data).batch(3)

    def train(model, **method):
        metrics = {"metrics": [keras.metrics.RootMeanSquaredError()], "weighted_metrics": ["mae"]}
        model.compile("adam", "mse", steps_per_execution=2, **metrics, **method)
        callbacks = [
            keras.callbacks.LearningRateScheduler(lambda epoch: 0.1 / (1 + epoch)),
            keras.callbacks.EarlyStopping(min_delta=100, patience=2, restore_best_weights=True),
        ]
        options = {"validation_data": data, "callbacks": callbacks, "shuffle": False}
        return model.fit(data, epochs=9, verbose=0, **options).history

    model = regressor(kernel_regularizer="l2")
    same_as_stock(train, model, stock_copy(model, kernel_regularizer="l2"), method)


@pytest.mark.parametrize("method", ["bptt", rb.BPTT(truncate=4)])
def test_a_stateful_layer_carries_its_state_between_batches(method):
    def train(model, **method):
        model.compile(keras.optimizers.SGD(0.1), "mse", **method)
        data = normal(6, 4, 2), normal(6, 4, 1)
        return model.fit(*data, batch_size=2, shuffle=False, verbose=0).history

    srn = rb.layers.SRN(3, return_sequences=True, stateful=True)
    model = randomised(rb.Sequential([keras.Input((4, 2), 2), srn, layers.Dense(1)]))
    same_as_stock(train, model, stock_copy(model, stateful=True), method)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:The model does not have")
def test_class_weights_on_a_model_that_is_built_by_fit():
    x, y = normal(4, 3, 2), np.array([0, 1, 1, 0])
    results = []
    for kind, srn, method in [
        (rb.Sequential, rb.layers.SRN, {"gradient": rb.BPTT(truncate=3)}),
        (keras.Sequential, layers.SimpleRNN, {}),
    ]:
        names = ["kernel_initializer", "recurrent_initializer", "bias_initializer"]
        seeded = {name: keras.initializers.RandomNormal(0, 0.5, i) for i, name in enumerate(names)}
        model = kind([srn(2, "softmax", **seeded)])
        model.compile("sgd", "sparse_categorical_crossentropy", metrics=["accuracy"], **method)
        history = model.fit(x, y, class_weight={0: 1, 1: 5}, epochs=2, verbose=0).history
        results.append(history | dict(enumerate(model.get_weights())))
    assert_close(*results, 1e-5)


@pytest.mark.slow_after(3)
@pytest.mark.parametrize(
    ("mode", "name", "method"),
    [
        ("jit_compile", "rtrl", rb.BPTT()),
        ("run_eagerly", "rtrl", rb.BPTT()),
        ("run_eagerly", "bptt", rb.BPTT(2)),
        ("jit_compile", "rtrl", rb.RTRL(2)),
        ("run_eagerly", "rtrl", RTRL),
        ("jit_compile", "snap1", rb.SnAp1(2)),
    ],
)
def test_modes_of_execution(mode, name, method):
    model, x, y = regressor(), normal(1, 5, 2), normal(1, 5, 1)
    period = method.truncate if isinstance(method, rb.BPTT) else method.update_every
    weights, predictions = by_hand.train(model.get_weights(), x, y, period or 5, name)
    model.compile(
        keras.optimizers.SGD(0.1), "mse", metrics=["mae"], gradient=method, **{mode: True}
    )
    history = model.fit(x, y, verbose=0).history
    assert getattr(model, mode)
    assert_close(model.get_weights(), weights, 1e-5)
    assert history["mae"] == pytest.approx([abs(predictions - y).mean()], 1e-5)


def test_a_strategy_with_one_replica():
    x, y = normal(2, 5, 2), normal(2, 5, 1)
    with tf.distribute.MirroredStrategy(["CPU:0"]).scope():
        model = regressor()
        model.compile(keras.optimizers.SGD(0.1), "mse", gradient=rb.BPTT(2))
    weights, _ = by_hand.train(model.get_weights(), x, y, 2, "bptt")
    model.fit(x, y, verbose=0)
    assert_close(model.get_weights(), weights, 1e-5)


@pytest.mark.slow
def test_batches_of_many_lengths():
    model = regressor()
    batches = [(normal(2, n, 2), normal(2, n, 1)) for n in (3, 1, 7, 40, 5)]
    weights = model.get_weights()
    for x, y in batches:
        weights, _ = by_hand.train(weights, x, y, x.shape[1], "rtrl")
    specs = tf.TensorSpec((None, None, 2)), tf.TensorSpec((None, None, 1))
    data = tf.data.Dataset.from_generator(lambda: batches, output_signature=specs)
    model.compile(keras.optimizers.SGD(0.1), "mse", metrics=["mae"], gradient="rtrl")
    model.fit(data, steps_per_epoch=5, verbose=0)
    assert_close(model.get_weights(), weights, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("policy", "method", "name"),
    [("mixed_float16", rb.RTRL(block=2), "rtrl"), ("mixed_bfloat16", rb.SnAp1(), "snap1")],
)
def test_mixed_precision(policy, method, name):
    keras.config.set_dtype_policy(policy)
    try:
        model, x, y = regressor(), normal(2, 9, 2), normal(2, 9, 1)
        optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(1.0), 256.0)
        actual, _ = gradient(model, method, x, y, optimizer=optimizer)
    finally:
        keras.config.set_dtype_policy("float32")
    after, _ = by_hand.train(model.get_weights(), x, y, 9, name, rate=1)
    assert_close(actual, [a - b for a, b in zip(model.get_weights(), after, strict=True)], 3e-2)


def test_masked_steps_and_missing_targets_count_in_neither_loss_nor_metrics():
    model, x, y = regressor(rb.layers.MaskNaN()), normal(3, 5, 2), normal(3, 5, 1)
    x[0, 1] = x[2] = y[1, 3] = np.nan
    y[2] = np.inf
    _, predictions = by_hand.train(model.get_weights(), x[:2], y[:2], 5, "bptt")
    errors = (predictions - y[:2])[~np.isnan(x[:2]).any(-1)]
    mse = np.nanmean(errors**2)
    model.compile("sgd", "mse", metrics=["mae", keras.metrics.RootMeanSquaredError(name="rmse")])
    expected = {"loss": mse, "mae": np.nanmean(abs(errors)), "rmse": mse**0.5}
    assert_close(model.evaluate(x, y, verbose=0, return_dict=True), expected, 1e-5)
    assert_close(model.train_on_batch(x, y, return_dict=True), expected, 1e-5)
    assert all(np.isfinite(w).all() for w in model.get_weights())


@pytest.mark.parametrize(
    ("method", "functional"),
    [(rb.BPTT(), False), (rb.BPTT(7), True), (rb.RTRL(3, 2, 1e6), False), (rb.SnAp1(4), True)],
)
def test_a_saved_model_remembers_its_method(method, functional, tmp_path):
    x = keras.Input((None, 2))
    model = rb.Model(x, rb.layers.SRN(2)(x)) if functional else chain(rb.layers.SRN(2))
    model.compile("adam", "mse", gradient=method)
    model.optimizer.build(model.weights)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert (type(loaded), loaded.gradient) == (type(model), method)
    assert_close(loaded.get_weights(), model.get_weights(), 0)


def test_a_models_own_compute_metrics_gets_the_predictions_of_all_windows():
    class Measuring(rb.Sequential):
        def compute_metrics(self, x, y, y_pred, sample_weight=None):
            return {"largest": tf.reduce_max(y_pred)}

    model, x = randomised(Measuring([keras.Input((None, 2)), layers.Dense(1)])), normal(2, 5, 2)
    model.compile("sgd", "mse", gradient=rb.BPTT(2))
    logs = model.test_on_batch(x, normal(2, 5, 1), return_dict=True)
    assert logs["largest"] == pytest.approx(np.max(model(x)))


def test_a_model_without_a_graph_trains_by_bptt_alone():
    class Own(rb.Model):
        def __init__(self):
            super().__init__()
            self.srn, self.head = rb.layers.SRN(3, return_sequences=True), layers.Dense(1)

        def call(self, x):
            return tf.identity(self.head(self.srn(x)))

    model, x, y = Own(), normal(2, 4, 2), normal(2, 4, 1)
    model(x)
    expected, _ = by_hand.train(randomised(model).get_weights(), x, y, 4, "bptt")
    with pytest.raises(ValueError, match="cannot be traced"):
        model.compile("sgd", "mse", gradient="rtrl")
    model.compile(keras.optimizers.SGD(0.1), "mse")
    model.fit(x, y, verbose=0)
    assert_close(model.get_weights(), expected, 1e-5)
