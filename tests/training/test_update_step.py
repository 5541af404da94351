"""The step that `fit` and the learner share."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from training import by_hand
from training.support import assert_close, normal, regressor

import keras_rnnbook as rb
from keras_rnnbook.gradients import PureModel
from keras_rnnbook.graph import Batch
from keras_rnnbook.training import TrainState, UpdateStep, build_objective

pytestmark = pytest.mark.usefixtures("float64")


@pytest.mark.parametrize(("name", "method"), [("rtrl", rb.RTRL(3, 1)), ("snap1", rb.SnAp1(3))])
def test_the_step_is_a_function_of_its_arguments_alone(name, method):
    model, x, y = regressor(), normal(2, 3, 2), normal(2, 3, 1)
    model.compile(keras.optimizers.SGD(0.1, momentum=0.9), "mse", gradient=method)
    step = UpdateStep(
        model, build_objective(model, PureModel(model, "A test")), skip_non_finite=True
    )
    valid, before = tf.ones((2, 3), tf.bool), model.get_weights()
    ones = tf.ones((2, 3), "float64")
    window = Batch([tf.constant(x)], [valid], [], [tf.constant(y)], [ones], [valid])
    start = TrainState(*step.read_variables(), step.initial_carry(2))
    traced = tf.function(lambda *given: step(*given, 2, 3)[0], autograph=False)

    for _ in range(2):
        assert_close(traced(start, window).weights, by_hand.train(before, x, y, 3, name)[0])
    assert_close(model.get_weights(), before, 0)
    assert model.optimizer.iterations == 0
    graph = traced.get_concrete_function(start, window).graph.as_graph_def()
    nodes = [*graph.node, *(node for f in graph.library.function for node in f.node_def)]
    assert [node.op for node in nodes if "Variable" in node.op or "PyFunc" in node.op] == []


class OnBareVariables(keras.optimizers.SGD):
    def update_step(self, gradient, variable, learning_rate):
        tf.convert_to_tensor(variable.handle)
        variable.assign_sub(tf.cast(learning_rate, variable.dtype) * gradient)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("make", "online"),
    [
        (lambda: keras.optimizers.AdamW(0.05, weight_decay=0.3, global_clipnorm=0.1), True),
        (lambda: keras.optimizers.SGD(0.1, gradient_accumulation_steps=2), True),
        (lambda: keras.optimizers.SGD(0.1, use_ema=True, ema_overwrite_frequency=2), False),
        (lambda: OnBareVariables(0.1), False),
    ],
    ids=["pure", "accumulating", "overwriting", "own"],
)
def test_fit_and_the_learner_update_as_the_optimiser_itself_does(make, online):
    x, y = normal(2, 8, 2), normal(2, 8, 1)
    by_tape = regressor()
    (srn, head), optimizer, state = by_tape.layers, make(), None
    for inputs, targets in zip(np.split(x, 4, 1), np.split(y, 4, 1), strict=True):
        with tf.GradientTape() as tape:
            h = srn(inputs, initial_state=state)
            loss = tf.reduce_mean((head(h) - targets) ** 2)
        optimizer.apply(tape.gradient(loss, by_tape.weights), by_tape.weights)
        state = h[:, -1]

    fitted = regressor()
    fitted.compile(make(), "mse", gradient=rb.BPTT(2))
    fitted.train_on_batch(x, y)
    assert_close(fitted.get_weights(), by_tape.get_weights())
    if online:  # The last three all update in place, so one of them serves for the learner.
        learned = regressor()
        learned.compile(make(), "mse", gradient=rb.BPTT(2))
        rb.OnlineLearner(learned).learn(x, y)
        assert_close(learned.get_weights(), by_tape.get_weights())
