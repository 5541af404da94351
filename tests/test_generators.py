"""Verifying a model neither samples from the process's random generators nor restores them."""

import random
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_rnnbook as rb
from keras_rnnbook import _compat


def draw():
    return random.random(), np.random.random(), float(tf.random.uniform(()))


def seed():
    keras.utils.set_random_seed(1)
    tf.random.set_seed(1)


@pytest.mark.parametrize("action", ["save", "stream"])
def test_another_thread_draws_just_what_it_would_have_drawn(action, tmp_path):
    drawn = []

    def meddle():
        seed()
        draw()
        with ThreadPoolExecutor(1) as other:
            drawn.append(other.submit(draw).result())

    class Meddler(keras.Layer):
        per_step = True

        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.inner = keras.layers.Dense(2)
            meddle()

        def call(self, x):
            if tf.executing_eagerly():
                meddle()
            return self.inner(x)

    model = rb.Sequential([keras.Input((None, 2)), Meddler(), rb.layers.SRN(1)])
    drawn.clear()
    seed()
    model.save(tmp_path / "model.keras") if action == "save" else rb.Stream(model)
    found = [*drawn, draw()]
    seed()
    assert len(found) > 1 and found == [draw() for _ in found]


def test_the_functions_are_put_back_after_the_last_thread_and_after_an_error():
    before = random.random, np.random.normal
    with pytest.raises(KeyError), _compat.private_random_generators():
        with _compat.private_random_generators():
            first = random.random()
        assert random.random() == first
        raise KeyError
    assert (random.random, np.random.normal) == before
