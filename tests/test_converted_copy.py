"""A converted model learns as its original does, and shares nothing with it."""

import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from reference.tools import assert_close, normal, randomise

import keras_rnnbook as rb
from keras_rnnbook import _compat

X = normal(2, 4, 3, dtype="float32")
IDS = np.random.default_rng(0).integers(1, 5, (2, 4)).astype("int32")
SEQ = {"return_sequences": True}
NAMED = {}  # a global dictionary, in which a copied function still finds the original


def sequential(*steps, kind=keras.Sequential):
    return randomise(kind([keras.Input((None, 3)), *steps]))


def gradients(model, x):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.sin(model(x)))
    return list(map(tf.convert_to_tensor, tape.gradient(loss, model.trainable_weights)))


def assert_independent_copy(model, stock, x):
    def parts(root):
        return set(map(id, [*_compat.sublayers(root), *root.variables]))

    assert not parts(model) & parts(stock)
    expected = [stock(x), *gradients(stock, x)]
    randomise(stock, seed=7)
    assert_close([model(x), *gradients(model, x)], expected)


class Head(keras.Layer):
    def __init__(self, held, read):
        super().__init__()
        self.held, self.read = held, read

    def call(self, h):
        return h @ ops.transpose(self.read(self.held))


TIES = {
    "closure": lambda table, _: layers.Lambda(lambda h: h @ ops.transpose(table.embeddings)),
    "argument": lambda table, _: layers.Lambda(
        lambda h, w: h @ ops.transpose(w), arguments={"w": table.embeddings}
    ),
    "layer": lambda table, _: Head(table, lambda held: held.embeddings),
    "variable": lambda table, _: Head(table.embeddings, lambda held: held),
    "operation": lambda table, _: lambda h: ops.einsum("btd,vd->btv", h, table.embeddings),
    "recurrent": lambda _, gru: layers.Lambda(lambda h: h @ gru.cell.kernel),
}


def tied(head):
    x, table, gru = (
        keras.Input((None,), dtype="int32"),
        layers.Embedding(5, 3),
        layers.GRU(3, **SEQ),
    )
    h = gru(table(x))
    return randomise(keras.Model(x, head(table, gru)(h)))


@pytest.mark.slow_after(3)
@pytest.mark.parametrize("name", TIES)
def test_tied_weights_stay_tied(name):
    stock = tied(TIES[name])
    assert_independent_copy(rb.convert(stock), stock, IDS)


def test_a_function_may_reach_a_weight_through_its_own_model():
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.table, self.gru = layers.Embedding(5, 3), layers.GRU(3)
            self.head = layers.Lambda(lambda h: h @ ops.transpose(self.table.embeddings))

        def call(self, ids):
            return self.head(self.gru(self.table(ids)))

    (stock := Net())(IDS)
    assert_independent_copy(rb.convert(randomise(stock)), stock, IDS)


def test_a_layer_that_is_also_wrapped_stays_one():
    dense = layers.Dense(3)
    steps = dense, layers.GRU(3, **SEQ), layers.TimeDistributed(dense)
    stock = randomise(keras.Sequential([keras.Input((4, 3)), *steps]))
    model = rb.convert(stock)
    assert model.layers[2].layer is model.layers[0]
    assert_independent_copy(model, stock, X)


@pytest.mark.parametrize("trainable", [True, False])
def test_a_weight_that_the_copy_would_read_from_the_original_is_refused(trainable):
    def head(table, _):
        NAMED["table"], table.trainable = table, trainable
        return layers.Lambda(lambda h: h @ ops.transpose(NAMED["table"].embeddings), name="head")

    with pytest.raises(ValueError, match=r"Lambda 'head'.*global"):
        rb.convert(tied(head))


def test_a_copy_with_other_gradients_alone_is_refused(monkeypatch):
    call = rb.layers.GRU.call

    def halved(self, sequences, initial_state=None, mask=None, training=None):
        y = call(self, sequences, initial_state, mask, training)
        return (y + tf.stop_gradient(y)) / 2

    halved.__module__ = call.__module__
    monkeypatch.setattr(rb.layers.GRU, "call", halved)
    with pytest.raises(ValueError, match=r"GRU 'own'.*gradients"):
        rb.convert(sequential(layers.GRU(2, name="own", recurrent_dropout=0.5)))


def test_a_penalty_that_the_graph_lacks_is_refused():
    class Penalised(keras.Sequential):
        def call(self, inputs, training=None, mask=None):
            self.add_loss(1e-6 * ops.sum(self.layers[0].cell.kernel ** 2))
            return super().call(inputs)

    with pytest.raises(ValueError, match="penalties"):
        rb.convert(sequential(layers.GRU(2), kind=Penalised))


@pytest.mark.parametrize("name", ["compute_loss", "fit"])
def test_a_model_that_trains_in_its_own_way_is_refused_with_a_way_that_works(name):
    stock = sequential(layers.GRU(2), kind=type("Own", (keras.Sequential,), {name: lambda _: 0}))
    with pytest.raises(ValueError, match=f"{name}.*rb.Model.*plain"):
        rb.convert(stock)
    assert_close(rb.convert(keras.Model(x := keras.Input((None, 3)), stock(x)))(X), stock(X))


class AlwaysDropping(layers.Dropout):
    def call(self, inputs):
        return super().call(inputs, training=True)


class DroppingByDefault(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.gru, self.drop = layers.GRU(8), layers.Dropout(0.5, seed=1)

    def call(self, x, training=True):
        return self.drop(self.gru(x), training=training)


@pytest.mark.filterwarnings("ignore:.*training=True")
@pytest.mark.parametrize(
    "noisy",
    [
        lambda x: layers.Dropout(0.5, seed=1)(layers.GRU(8)(x), training=True),
        lambda x: AlwaysDropping(0.5, seed=1)(layers.GRU(8)(x)),
        lambda x: DroppingByDefault()(x),
    ],
)
def test_monte_carlo_dropout_goes_on_with_the_same_draws(noisy):
    stock = randomise(keras.Model(x := keras.Input((None, 3)), noisy(x)))
    model = rb.convert(stock)
    draws = [model(X), model(X)]
    assert not np.allclose(*draws)
    assert_close(draws, [stock(X), stock(X)])


def test_monte_carlo_dropout_within_a_recurrent_layer_stays_on():
    x = keras.Input((None, 3))
    model = rb.convert(keras.Model(x, layers.LSTM(8, dropout=0.5, seed=1)(x, training=True)))
    assert not np.allclose(model(X), model(X))


def test_a_model_that_is_random_by_default_is_refused():
    class Own(keras.Sequential):
        def call(self, inputs, training=True, mask=None):
            return super().call(inputs, training)

    with pytest.raises(ValueError, match="`training=True` by default"):
        rb.convert(sequential(layers.Dropout(0.5), kind=Own))


class Folded(keras.Layer):
    """It makes its layers late, and runs them along an axis that it folds by its size."""

    def build(self, shape):
        self.gru, self.norm = layers.GRU(2, **SEQ), layers.LayerNormalization()

    def call(self, x):
        h = self.gru(ops.reshape(x, (-1, 3, 1)))
        return self.norm(ops.reshape(h, (ops.shape(x)[0], -1, 6)))

    def compute_output_shape(self, shape):
        return (*shape[:2], 6)


class Averaged(keras.Layer):
    def build(self, shape):
        self.gru = layers.GRU(2, **SEQ)

    def call(self, x):
        return ops.sum(self.gru(x), axis=1) / (x.shape[1] or 1)


@pytest.mark.parametrize("block", [Folded, Averaged])
def test_a_block_that_no_graph_can_hold_stays_and_saves(block, tmp_path):
    stock = keras.Sequential([keras.Input((None, 3)), block()])
    with pytest.warns(UserWarning, match="stays"):
        model = rb.convert(stock)
    model.save(tmp_path / "m.keras")
    assert_independent_copy(model, stock, X)
    if block is Averaged:  # Keras cannot load the other, converted or not.
        loaded = keras.saving.load_model(tmp_path / "m.keras", {"Averaged": block})
        assert_close(loaded(X), model(X))


def test_a_compiled_graph_that_stays_is_copied_with_its_nodes():
    class Floored(keras.Model):
        def call(self, inputs, training=None, mask=None):
            return super().call(tf.maximum(inputs, -1))

    x = keras.Input((None, 3))
    inner = Floored(x, 2 * layers.Dense(2)(x))
    inner.compile("sgd", "mse")
    with pytest.warns(UserWarning, match="stays"):
        model = rb.convert(stock := sequential(inner, layers.GRU(2)))
    assert not model.layers[0].compiled
    assert model.layers[0].get_config()["layers"][1]["inbound_nodes"]
    assert_independent_copy(model, stock, X)


WORDS = np.array([["a b"], ["b c b"]], object)
ADAPTED = {
    "Normalization": (layers.Normalization, X, 3 * X + 1),
    "Discretization": (lambda: layers.Discretization(num_bins=3), X, X + 1),
    "IntegerLookup": (layers.IntegerLookup, IDS, IDS + 2),
    "tf-idf": (lambda: layers.TextVectorization(4, output_mode="tf_idf"), WORDS, WORDS + " c c a"),
}


@pytest.mark.parametrize("name", ADAPTED)
def test_adapting_the_copy_leaves_the_original_alone(name, tmp_path):
    make, *samples = ADAPTED[name]
    x, other = map(tf.constant, samples)
    (layer := make()).adapt(x)
    stock = keras.Sequential([keras.Input(x.shape[1:], dtype=x.dtype.name), layer])
    model, before = rb.convert(stock), stock(x)
    model.save(tmp_path / "m.keras")
    assert_close([model(x), keras.saving.load_model(tmp_path / "m.keras")(x)], [before] * 2)
    model.layers[0].adapt(other)
    assert not np.allclose(model(x), before)
    assert_close(stock(x), before)


def test_what_is_frozen_within_a_frozen_model_is_kept():
    stock = sequential(dense := layers.Dense(3), layers.GRU(2))
    stock.trainable, dense.trainable, dense.bias.trainable = False, True, False
    model = rb.convert(stock)
    assert not model.trainable
    assert [w.trainable for w in model.weights] == [w.trainable for w in stock.weights]


def test_padding_that_a_model_works_out_itself_is_no_difference():
    x, lengths = keras.Input((4, 3)), keras.Input((1,), dtype="int32")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Keras's, that it drops the mask
        h = layers.GRU(2, **SEQ)(x, mask=ops.less(ops.arange(4)[None], lengths))
        stock = randomise(keras.Model([x, lengths], layers.GRU(2)(h)))
        model, whole = rb.convert(stock), [X, np.full((2, 1), 4)]
        assert_close(model(whole), stock(whole))
