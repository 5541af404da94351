"""Whatever interrupts a call, the learner and its files hold all of that call or none of it."""

import pickle
import signal
from concurrent.futures import ThreadPoolExecutor, wait

import keras
import numpy as np
import pytest
from numpy.testing import assert_equal
from training.support import chain, normal

import keras_rnnbook as rb
from keras_rnnbook.online.learning.compiled import CompiledLearner
from keras_rnnbook.online.learning.scoring import OutputScores

X, Y = normal(2, 150, 2), normal(2, 150, 1)  # three blocks


@pytest.fixture(scope="module", params=["pure", pytest.param("in place", marks=pytest.mark.slow)])
def learner(request):
    """It has every kind of state: random generators, a long delay, waiting steps and scores."""
    model = chain(rb.layers.SRN(3, return_sequences=True, dropout=0.2), keras.layers.Dense(1))
    accumulation = None if request.param == "pure" else 2
    optimizer = keras.optimizers.Adam(gradient_accumulation_steps=accumulation)
    model.compile(optimizer, "mse", gradient=rb.BPTT(4))
    learner = rb.OnlineLearner(model, delay=70, standardize=True)
    learner.learn(X[:, :81], Y[:, :81])
    return learner


def everything(learner):
    variables = learner.model.variables + learner.model.optimizer.variables
    return learner.__reduce__()[2], [variable.numpy() for variable in variables]


def put_back(learner, stored):
    arrays, values = stored
    learner.__setstate__(arrays)
    variables = learner.model.variables + learner.model.optimizer.variables
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


def after(owner, name, event, patch):
    method = getattr(owner, name)
    patch.setattr(owner, name, lambda *args: (method(*args), event())[0])


@pytest.fixture
def on_ctrl_c():
    before = signal.getsignal(signal.SIGINT)
    yield lambda handler: signal.signal(signal.SIGINT, lambda *_: handler())
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("place", [(CompiledLearner, "run_block"), (OutputScores, "__call__")])
def test_an_interrupted_call_is_as_if_never_made(learner, ctrl_c, monkeypatch, place):
    before = everything(learner)
    expected = learner.learn(X, Y), everything(learner)
    put_back(learner, before)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        after(*place, ctrl_c, patch)
        learner.learn(X[::-1], Y)
    assert_equal(everything(learner), before)
    steps_seen = learner.steps_seen
    assert_equal((learner.learn(X, Y), everything(learner)), expected)
    assert learner.steps_seen == steps_seen + X.shape[1]


def test_so_is_a_change_of_the_batch_elements_that_fails(learner, monkeypatch):
    def fail():
        raise MemoryError

    before = everything(learner)
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        after(OutputScores, "select", fail, patch)
        learner.remove_rows([0])
    assert_equal(everything(learner), before)


def test_no_signal_handler_is_replaced(learner, monkeypatch):
    monkeypatch.setattr(signal, "signal", None)
    assert np.isfinite(learner.learn(X, Y)).all()


def test_a_handler_stores_the_last_whole_call_and_this_one_goes_on(learner, on_ctrl_c, monkeypatch):
    before, pickles = everything(learner), []
    expected = learner.learn(X, Y), everything(learner)
    put_back(learner, before)
    on_ctrl_c(lambda: pickles.append(pickles or pickle.dumps(learner)))
    with monkeypatch.context() as patch:
        after(CompiledLearner, "run_block", lambda: signal.raise_signal(signal.SIGINT), patch)
        predictions = learner.learn(X, Y)
    assert_equal((predictions, everything(learner)), expected)
    assert_equal(everything(pickle.loads(pickles[0])), before)


def test_a_handler_cannot_learn_inside_a_call(learner, on_ctrl_c, monkeypatch):
    before = everything(learner)
    on_ctrl_c(lambda: learner.learn(X, Y))
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="in progress"):
        after(CompiledLearner, "run_block", lambda: signal.raise_signal(signal.SIGINT), patch)
        learner.learn(X, Y)
    assert_equal(everything(learner), before)


def test_another_thread_waits_for_the_call(learner, monkeypatch):
    readings = []

    def read_meanwhile():
        readings.append(pool.submit(everything, learner))
        wait(readings, timeout=0.05)

    with ThreadPoolExecutor() as pool, monkeypatch.context() as patch:
        after(CompiledLearner, "run_block", read_meanwhile, patch)
        learner.learn(X, Y)
    for reading in readings:
        assert_equal(reading.result(), everything(learner))
