"""The defaults of `NARX.identify` on simulated plants. Run with `-s` to see the figures."""

import numpy as np
import pytest
from sysid import plants

import keras_rnnbook as rb

pytestmark = pytest.mark.optimised


@pytest.mark.parametrize(
    ("plant", "lags", "steps", "noise", "bound"),
    [
        (plants.narma10, 10, 2000, 0.01, 0.1),
        (plants.duffing, 3, 300, 0.1, 0.1),
        (plants.duffing, 3, 20_000, 1e-4, 0.005),
        (plants.coupled, 3, 1000, 0.1, 0.1),
    ],
)
def test_free_runs_on_new_inputs(plant, lags, steps, noise, bound):
    (u, y), test = plant(steps, seed=10), plant(2000, seed=11)
    y = plants.noisy(y, noise, seed=10)
    narx, linear = rb.models.NARX(lags, lags), rb.models.AR(lags, lags)
    # All 100 iterations on the longest record would take minutes.
    narx.identify(u, y, iterations=15 if steps > 10_000 else 100, verbose=False)
    linear.identify(u, y)
    ours, theirs = (1 - rb.models.diagnose(m, *test).fit / 100 for m in (narx, linear))
    print(f"\n{plant.__name__}, {steps} steps: RMSE / std {ours.round(4)}, ARX {theirs.round(4)}")
    assert (ours < bound).all() and (ours < theirs / 2).all()


def coverage(model, u, y, steps):
    """How often 90% intervals hold the truth, for each number of steps ahead."""
    ends = range(20, len(y) - steps, steps)

    def cut(x, start, stop):
        return None if x is None else [x[end + start : end + stop] for end in ends]

    results = model.forecast(cut(u, -20, 0), cut(y, -20, 0), steps, cut(u, 0, steps), level=0.9)
    _, lower, upper = np.swapaxes(results, 0, 1)
    shares = np.mean((lower <= cut(y, 0, steps)) & (cut(y, 0, steps) <= upper), axis=0)
    print(f"\n{len(ends)} forecasts: coverage {shares.min():.3f} to {shares.max():.3f}")
    return shares


def test_intervals_cover_under_measurement_noise():
    u, y = plants.duffing(11_000, seed=12)
    y = plants.noisy(y, 0.1, seed=12)
    model = rb.models.NARX(3, 3)
    model.identify(u[:1000], y[:1000], verbose=False)
    np.testing.assert_allclose(coverage(model, u[1000:6000], y[1000:6000], 10), 0.9, atol=0.05)


def test_intervals_cover_under_process_noise_without_inputs():
    y = np.random.default_rng(13).normal(size=11_000)
    for t in range(2, len(y)):
        y[t] += 0.9 * y[t - 1] - np.tanh(y[t - 2]) / 2
    model = rb.models.NARX([], 2)
    model.identify(None, y[:1000], verbose=False)
    np.testing.assert_allclose(coverage(model, None, y[1000:6000], 10), 0.9, atol=0.05)
