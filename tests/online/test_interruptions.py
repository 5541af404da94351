"""Whatever interrupts a call, a file holds all of it or none of it."""

import pickle
import signal

import numpy as np
import pytest
from training.support import normal, regressor

import keras_rnnbook as rb
from keras_rnnbook.online import forecaster as forecasting
from keras_rnnbook.online.network import Network

pytestmark = pytest.mark.skipif(not hasattr(signal, "SIGUSR1"), reason="needs POSIX signals")
X, Y = normal(1, 4, 2), normal(1, 4, 1)


@pytest.fixture(scope="module")
def traced():
    model = regressor()
    model.compile("sgd", "mse", gradient=rb.BPTT(2))
    return rb.OnlineLearner(model)


@pytest.fixture
def learner(traced):
    traced.reset()
    return traced


@pytest.fixture
def handle():
    before = {}
    yield lambda number, handler: before.setdefault(number, signal.signal(number, handler))
    for number, handler in before.items():
        signal.signal(number, handler)


def after(owner, name, event, monkeypatch):
    method = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: (method(*args), event())[0])


def time_out(*_):
    raise TimeoutError


def test_every_handler_waits_and_runs_even_if_another_raises(
    learner, handle, monkeypatch, tmp_path
):
    def signals():
        for number in signal.SIGALRM, signal.SIGUSR1, signal.SIGALRM, signal.SIGUSR1:
            signal.raise_signal(number)

    handle(signal.SIGALRM, time_out)
    handle(signal.SIGUSR1, lambda *_: learner.save(tmp_path / "learner"))
    after(learner._windows, "advance", signals, monkeypatch)
    with pytest.raises(TimeoutError):
        learner.learn(X, Y)
    assert signal.getsignal(signal.SIGALRM) is time_out
    loaded = rb.OnlineLearner.load(tmp_path / "learner")
    assert loaded._rows == 1
    np.testing.assert_equal(loaded._arrays(), learner._arrays())


@pytest.mark.parametrize("fault", [MemoryError, TimeoutError, ValueError])
def test_nothing_is_saved_after_an_error_within_a_call(learner, monkeypatch, tmp_path, fault):
    def fail():
        raise fault

    with monkeypatch.context() as patch, pytest.raises(fault):
        after(learner._windows, "advance", fail, patch)
        learner.learn(X, Y)
    for store in lambda: learner.save(tmp_path / "learner"), lambda: pickle.dumps(learner):
        with pytest.raises(ValueError, match="half learned"):
            store()
    assert not list(tmp_path.iterdir())


def test_code_that_runs_within_a_call_cannot_save(learner, monkeypatch, tmp_path):
    after(learner._windows, "advance", lambda: learner.save(tmp_path / "learner"), monkeypatch)
    with pytest.raises(ValueError, match="half learned"):
        learner.learn(X, Y)


def test_a_handler_that_learns_waits_for_a_save(learner, handle, monkeypatch, tmp_path):
    learner.learn(X, Y)
    state, weights = learner.state, learner.model.get_weights()
    handle(signal.SIGUSR1, lambda *_: learner.learn(X, Y))
    with monkeypatch.context() as patch:
        after(type(learner.model), "save", lambda: signal.raise_signal(signal.SIGUSR1), patch)
        learner.save(tmp_path / "learner")
    loaded = rb.OnlineLearner.load(tmp_path / "learner")
    np.testing.assert_equal((loaded.state, loaded.model.get_weights()), (state, weights))
    assert not np.array_equal(learner.model.get_weights()[0], weights[0])


def test_a_long_update_is_one_call(handle, monkeypatch):
    forecaster = rb.OnlineForecaster(1)
    monkeypatch.setattr(forecasting, "_STEPS", 4)
    monkeypatch.setattr(Network, "forecast", lambda _, x, targets: np.zeros_like(targets))
    handle(signal.SIGALRM, time_out)
    after(Network, "forecast", lambda: signal.raise_signal(signal.SIGALRM), monkeypatch)
    with pytest.raises(TimeoutError):
        forecaster.update(normal(12, 1))
    assert forecaster.rows_seen == 12
