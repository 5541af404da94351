"""What runs under XLA, and how often it compiles."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from reference.tools import assert_close, normal, randomise
from reference.user_cells import LeakyCell

import keras_rnnbook as rb
from keras_rnnbook import _compat


class NeedsNoXla(LeakyCell):
    """Holds an operation that XLA cannot compile, so that compiling it is seen to fail."""

    def step(self, weights, projected, state):
        one = tf.strings.to_number(tf.strings.as_string(tf.stop_gradient(state[0]) * 0 + 1))
        return super().step(weights, projected, [state[0] * tf.stop_gradient(one)])


def loops(function, *inputs):
    """Whether each innermost loop in a trace lies inside a call that XLA must compile."""
    graph = (
        tf.function(function, autograph=False).get_concrete_function(*inputs).graph.as_graph_def()
    )
    library = {f.signature.name: f for f in graph.library.function}

    def visit(nodes, compiled):
        for node in nodes:
            if node.op in ("While", "StatelessWhile"):
                body = library[node.attr["body"].func.name].node_def
                yield from list(visit(body, compiled)) or [compiled]
            elif "f" in node.attr:
                inner = compiled or (
                    "_XlaMustCompile" in node.attr and node.attr["_XlaMustCompile"].b
                )
                yield from visit(library[node.attr["f"].func.name].node_def, inner)

    return list(visit(graph.node, False))


@pytest.mark.parametrize("sequential", [keras.Sequential, rb.Sequential])
def test_both_loops_of_a_train_step_are_compiled(sequential):
    model = sequential([keras.Input((None, 2)), rb.layers.LSTM(3)])
    model.compile("sgd", "mse")
    data = tf.TensorSpec((None, None, 2)), tf.TensorSpec((None, 3))
    assert loops(model.train_step, data) == [True, True]


def test_prediction_is_compiled_but_a_foreign_trace_is_not():
    model = rb.Sequential([keras.Input((None, 2)), rb.layers.GRU(3)])
    spec = tf.TensorSpec((None, None, 2))
    assert loops(model.predict_step, spec) == [True]
    assert loops(lambda x: model(x), spec) == [False]


def test_the_mode_does_not_choose_the_unroll_policy():
    layer, spec = randomise(rb.layers.GRU(3), 2), tf.TensorSpec((None, None, 2))

    def differentiated(x):
        with tf.GradientTape() as tape:
            y = layer(x, training=False)
        return tape.gradient(y, layer.weights)

    assert loops(lambda x: layer(x, training=True), spec) == [False]
    assert set(loops(differentiated, spec)) == {True}


def test_fit_really_reaches_xla_and_a_cell_may_opt_out():
    def trained(cell):
        model = randomise(rb.Sequential([keras.Input((None, 2)), rb.layers.RNN(cell)]))
        model.compile("sgd", "mse")
        model.train_on_batch(normal(3, 4, 2), normal(3, 2))
        return model.get_weights()

    with pytest.raises(tf.errors.InvalidArgumentError, match="XLA"):
        trained(NeedsNoXla())
    cell = NeedsNoXla()
    cell.supports_jit = False
    assert_close(trained(cell), trained(LeakyCell()))


def test_many_lengths_reach_the_compiled_loop_as_a_few(monkeypatch):
    seen, function = set(), _compat.function

    def spy(python_function, **options):
        compiled = function(python_function, **options)

        def call(primals, *rest):
            note = tf.numpy_function(
                lambda shape: seen.add(tuple(shape)) or True, [tf.shape(primals.projected)], tf.bool
            )
            with tf.control_dependencies([note]):
                return compiled(primals, *rest)

        call.get_concrete_function = compiled.get_concrete_function
        forward = options.get("jit_compile") and python_function.__name__ == "forward"
        return call if forward else compiled

    monkeypatch.setattr(_compat, "function", spy)
    model = rb.Sequential([keras.Input((None, 1)), rb.layers.SRN(2)])
    model.compile("sgd", "mse")
    sequences = [np.ones((n, 1)) for n in range(2, 100, 7)]
    data = rb.batches(sequences, np.ones((14, 2)), batch_size=1, shuffle=False)
    model.fit(data, verbose=0)
    assert not model.jit_compile
    assert sorted(shape[0] for shape in seen) == [32, 128]


class NeedsTheLength(rb.Sequential):
    def train_step(self, data):
        return super().train_step(data) | {"steps": tf.constant(data[0].shape[1])}


def test_a_step_that_needs_the_length_gets_it_from_a_dataset_that_declares_none():
    batch = normal(2, 4, 2), normal(2, 4, 1)
    specs = tf.TensorSpec((None, None, 2)), tf.TensorSpec((None, None, 1))
    data = tf.data.Dataset.from_generator(lambda: [batch], output_signature=specs)
    model = NeedsTheLength([keras.Input((None, 2)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    assert model.fit(data, steps_per_epoch=1, verbose=0).history["steps"] == [4]
