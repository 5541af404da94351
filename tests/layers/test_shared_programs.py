"""Equal traces share one program of XLA's, and no others do."""

import gc
import threading
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from reference.tools import assert_close, normal, randomise

import keras_rnnbook as rb
from keras_rnnbook import _compat

X = normal(3, 4, 2, dtype="float32")


def programs(model):
    """The names of the functions that XLA compiles for a step of training."""
    model.compile("sgd", "mse")
    specs = tf.TensorSpec(X.shape), tf.TensorSpec((3, 3))
    graph = tf.function(model.train_step, autograph=False).get_concrete_function(specs).graph
    calls = [op.node_def.attr for op in graph.get_operations()]
    return {attributes["f"].func.name for attributes in calls if "_XlaMustCompile" in attributes}


def model_of(layer, seed=0):
    return randomise(rb.Sequential([keras.Input((None, 2)), layer]), seed=seed)


def collect():
    for thread in threading.enumerate():
        if thread.name == "compile ahead":  # It holds the trace until it ends.
            thread.join()
    while gc.collect():
        pass


@pytest.mark.skipif(keras.__version__ < "3.16", reason="Its optimiser keeps the trace alive.")
def test_a_dropped_model_frees_its_weights():
    model = model_of(rb.layers.GRU(3))
    model.compile("sgd", "mse")
    model.train_on_batch(X, normal(3, 3))
    variable = weakref.ref(model.weights[0].value)
    del model
    collect()
    assert variable() is None


def test_a_further_model_runs_the_programs_of_a_dropped_one_on_its_own_weights():
    first = model_of(rb.layers.GRU(3))
    names = programs(first)
    first.train_on_batch(X, normal(3, 3))
    del first
    collect()

    second, stock = model_of(rb.layers.GRU(3), seed=1), model_of(keras.layers.GRU(3), seed=1)
    assert len(names) == 2
    assert programs(second) == names
    stock.compile("sgd", "mse")
    for model in (second, stock):
        model.train_on_batch(X, normal(3, 3))
    assert_close(second.get_weights(), stock.get_weights())


def in_a_loop(step):
    return lambda x: tf.while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, step(x)), (0, x))[1]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (lambda x: x * 2, lambda x: x * 3),
        (lambda x: x - tf.sin(x), lambda x: tf.sin(x) - x),
        (lambda x: tf.nn.leaky_relu(x, 0.1), lambda x: tf.nn.leaky_relu(x, 0.2)),
        (lambda x: tf.split(x, 2, 2)[0], lambda x: tf.split(x, 2, 2)[1]),
        (lambda x: [tf.sin(x), tf.cos(x)], lambda x: [tf.sin(x), tf.cos(x)][::-1]),
        (in_a_loop(lambda x: x + 1), in_a_loop(lambda x: x + 2)),
    ],
    ids=["constant", "operands", "attribute", "output", "results", "loop"],
)
def test_functions_that_differ_in_one_detail_stay_apart(one, other):
    names = []
    for body in (one, other, one):
        traced = _compat.function(body, jit_compile=True).get_concrete_function(tf.constant(X))
        assert_close(traced(tf.constant(X)), body(tf.constant(X)))
        names.append(traced.name)
    assert names[0] == names[2] != names[1]


def test_a_shared_program_reads_and_writes_the_variables_of_its_caller():
    def counter(start):
        variable = tf.Variable(start)
        step = np.full(200, start, "float32")  # A large constant is an argument too.
        step = tf.constant(step)
        function = _compat.function(lambda: variable.assign_add(step[0]), jit_compile=True)
        return variable, function

    (a, count_a), (b, count_b) = counter(1.0), counter(10.0)
    assert [float(count()) for count in (count_a, count_b, count_b)] == [2, 20, 30]
    assert (float(a), float(b)) == (2, 30)
    assert count_a.get_concrete_function().name == count_b.get_concrete_function().name
