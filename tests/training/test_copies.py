"""A copy gives the same next output and makes the same next update."""

import copy
import functools
import pickle

import keras
import pytest
from keras import layers
from reference.tools import assert_close, normal, randomise

import keras_rnnbook as rb
from keras_rnnbook.layers import GRU, SRN, TDNN

X, Y = normal(2, 5, 2, dtype="float32"), normal(2, 5, 1, dtype="float32")


@keras.saving.register_keras_serializable("tests")
class Gain(layers.Layer):
    def __init__(self, gain=1.0, **kwargs):
        super().__init__(**kwargs)
        self.gain, self.inner = gain, layers.Dense(2)

    def build(self, shape):
        self.inner.build(shape)

    def call(self, x):
        return self.gain * self.inner(x)


def tinkered(kind):
    """With everything that a config leaves out."""
    frozen = layers.Dense(2, kernel_initializer=keras.initializers.HeNormal(0), trainable=False)
    parts = [gain := Gain(), TDNN(2, 1), frozen, layers.Dense(1)]
    x = y = keras.Input((None, 2))
    for layer in parts:
        y = layer(y)
    model = randomise(rb.Sequential([x, *parts]) if kind == "sequential" else rb.Model(x, y))
    gain.gain, gain.per_step, gain.inner.trainable = keras.ops.ones(2) * 3, True, False
    parts[1].cell.kernel.trainable = False
    optimizer = keras.optimizers.AdamW(0.1, 0.5)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    model.compile(optimizer, "mse", gradient=rb.BPTT(3), jit_compile=False)
    return model


def after_one_update(model):
    model.train_on_batch(X, Y)
    return [model(X), *model.get_weights()]


@functools.cache
def original_after_one_update(kind):
    return after_one_update(tinkered(kind))


def saved(model, folder):
    model.save(folder / "m.keras")
    return keras.saving.load_model(folder / "m.keras")


def cloned(model, _):
    clone = keras.models.clone_model(model)
    clone.set_weights(model.get_weights())
    return clone


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    ("kind", "duplicate"),
    [
        ("sequential", saved),
        ("functional", saved),
        ("sequential", cloned),
        ("functional", cloned),
        ("sequential", lambda model, _: copy.deepcopy(model)),
    ],
)
def test_what_was_set_afterwards_is_kept(kind, duplicate, tmp_path):
    model = tinkered(kind)
    copied = duplicate(model, tmp_path)
    assert type(copied) is type(model) and copied.gradient == model.gradient
    assert_close(after_one_update(copied), original_after_one_update(kind), 0)


def test_a_config_that_was_edited_is_obeyed_and_keras_still_reads_it():
    config = rb.Model(x := keras.Input((None, 2)), Gain(2.0)(x)).get_config()
    config["layers"][1]["config"]["gain"] = 5.0
    assert [kind.from_config(dict(config)).layers[1].gain for kind in (rb.Model, keras.Model)] == [
        5,
        5,
    ]


def test_an_optimiser_keeps_its_moments_after_a_layer_is_frozen(tmp_path):
    model = randomise(rb.Sequential([keras.Input((None, 2)), layers.Dense(2), layers.Dense(1)]))
    model.compile("adam", "mse")
    model.train_on_batch(X, Y)
    model.layers[0].trainable = False
    copied = saved(model, tmp_path)
    assert_close(list(copied.optimizer.variables), list(model.optimizer.variables), 0)


def test_clones_of_subclasses_keep_their_class():
    class Scaled(rb.Sequential):
        def __init__(self, layers, factor):
            super().__init__(layers)
            self.factor = factor

        def call(self, inputs, training=None, mask=None):
            return self.factor * super().call(inputs)

    tagger = rb.models.SequenceTagger(TDNN(2, 1), 3, features=2)
    for model in Scaled([keras.Input((None, 2)), TDNN(2, 1)], 7.0), tagger:
        clone = cloned(randomise(model), None)
        assert type(clone) is type(model)
        assert_close(clone(X), model(X), 0)
    assert type(keras.models.clone_model(keras.Sequential([layers.Dense(1)]))) is keras.Sequential


class Unregistered(layers.Layer):
    def call(self, x):
        return -x


def test_a_pickled_model_keeps_its_state_its_seeds_and_unregistered_classes():
    parts = [Unregistered(), layers.Dropout(0.5), GRU(2, stateful=True)]
    model = randomise(rb.Sequential([keras.Input(batch_shape=X.shape), *parts]))
    model(X, training=True)
    copied = pickle.loads(pickle.dumps(model))
    assert_close(copied(X, training=True), model(X, training=True), 0)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_streams_and_learners_go_on_exactly(duplicate):
    parts = [layers.Dropout(0.3), SRN(1, return_sequences=True)]
    model = randomise(rb.Sequential([keras.Input((None, 2)), *parts]))
    model.compile("adam", "mse", gradient=rb.BPTT(2))
    learner, stream = rb.OnlineLearner(model), rb.Stream(model)
    learner.learn(X, Y), stream(X)
    copies = duplicate((learner, stream))
    assert copies[0].model is copies[1].model is not model
    assert_close([copies[0].learn(X, Y), copies[1](X)], [learner.learn(X, Y), stream(X)], 0)


@pytest.mark.parametrize("policies", [("mixed_float16", "float32"), ("float32", "mixed_float16")])
def test_the_dtype_policy_at_loading_changes_nothing(policies, tmp_path):
    try:
        keras.config.set_dtype_policy(policies[0])
        model = randomise(rb.Model(x := keras.Input((None, 2)), layers.Dense(1)(Gain()(x))))
        model.compile("adam", "mse")
        keras.config.set_dtype_policy(policies[1])
        copied = saved(model, tmp_path)
        assert keras.config.dtype_policy().name == policies[1]
    finally:
        keras.config.set_dtype_policy("float32")
    assert type(copied.optimizer) is type(model.optimizer)
    assert_close(copied(X), model(X), 0)


def test_an_h5_file_keeps_the_class_unless_it_would_lose_the_method(tmp_path):
    model = randomise(rb.Sequential([keras.Input((None, 2)), TDNN(1, 1)]))
    model.save(tmp_path / "m.h5")
    loaded = keras.saving.load_model(tmp_path / "m.h5")
    assert type(loaded) is rb.Sequential
    assert_close(loaded(X), model(X), 0)
    model.compile("sgd", "mse", gradient="rtrl")
    with pytest.raises(ValueError, match=r"\.keras"):
        model.save(tmp_path / "m.h5")


@pytest.mark.parametrize("name", ["m.weights.h5", "m.keras"])
def test_checkpoints_of_the_stock_original_and_of_the_converted_model_load(name, tmp_path):
    cells = layers.RNN([layers.SimpleRNNCell(2), layers.GRUCell(2)], return_sequences=True)
    parts = [norm := layers.Normalization(), cells, layers.SimpleRNN(2, return_sequences=True)]
    stock = keras.Sequential([keras.Input((None, 2)), *parts, layers.SimpleRNN(1)])
    model = copy.deepcopy(rb.convert(stock))
    norm.adapt(3 * X + 1)
    for source in stock, rb.convert(stock):
        randomise(source, seed=len(type(source).__module__))
        (source.save if name.endswith("keras") else source.save_weights)(tmp_path / name)
        model.load_weights(tmp_path / name)
        assert_close(model(X), source(X))


def test_a_clone_given_the_weights_has_the_adapted_statistics():
    model = rb.Sequential([keras.Input((None, 2)), norm := layers.Normalization()])
    norm.adapt(3 * X + 2)
    assert_close(cloned(model, None)(3 * X + 2), (X - X.mean((0, 1))) / X.std((0, 1)))
