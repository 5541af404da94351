"""Scores `select` on simulated plants beside a linear ARX model.

Seeds from 11 to 13 had no part in choosing the settings. Under feedback control, ARX reads the
output from the controller's answer in the same time step, which flatters its one-step error.
"""

import argparse
import warnings

import harness
import keras
import numpy as np
import pandas as pd
from scipy.signal import lfilter

import keras_rnnbook as rb

HISTORY, LEADS = 50, (1, 5, 20, 60)


def held(random, steps, hold):
    return random.uniform(-1, 1, steps).repeat(random.integers(1, 2 * hold, steps))[:steps]


def slide(steps, force, dt, noise, random):
    """A mass with viscous and dry friction and a small constant load. `force` may read `y`."""
    u, y, position, speed = np.zeros(steps), np.zeros(steps), 0.0, 0.0
    for t in range(steps):
        y[t] = position + noise * random.normal()
        u[t] = force(t, y)
        for _ in range(10):
            free = speed + dt / 10 * (u[t] - 2 * speed - 0.03)
            speed = np.sign(free) * max(abs(free) - 0.22 * dt / 10, 0)
            position += dt / 10 * speed
    return u, y


def friction(random, steps=3000):
    force = held(random, steps, 20)
    return slide(steps, lambda t, _: force[t], 0.02, 1e-3, random)


def friction_under_control(random, steps=12_000):
    target = lfilter([1e-4], np.poly([0.99, 0.99]), 0.15 * held(random, steps, 300))

    def force(t, y):
        return np.clip(400 * (target[t] - y[t]) - 30 * (y[t] - y[max(t - 1, 0)]) / 0.002, -3, 3)

    return slide(steps, force, 0.002, 2e-7, random)


def magnitude(random, steps=400):
    """A resonant drive whose speed sensor ignores the direction, and is filtered."""
    u = np.sign(held(random, steps + 50, 5)) * np.abs(held(random, steps + 50, 8)) + 0.1
    poles = np.poly([0.8, 0.9 * np.exp(0.55j), 0.9 * np.exp(-0.55j)]).real
    speed = lfilter([0, 0, poles.sum()], poles, u)
    return u[50:], lfilter([0.7], [1, -0.3], abs(speed))[50:] + 0.01 * random.normal(size=steps)


def drifting(random, steps=2000):
    u = held(random, steps, 10)
    y = lfilter([0, 0, 0.3], [1, -0.7], u + 0.2 * u**2)
    return u, y + lfilter([0.02], [1, -0.98], random.normal(size=steps)) + 0.01 * random.normal(
        size=steps
    )


def lightly_damped(random, steps=2000):
    u, poles = random.normal(size=steps), [1, -2 * 0.995 * np.cos(0.3), 0.995**2]
    y = lfilter([0, 0.03], poles, u + 0.2 * random.normal(size=steps))
    return u, y + 0.005 * random.normal(size=steps)


def tanks(random, steps=1000):
    """Two tanks that overflow now and then. The record is short for so slow a plant."""
    tones = np.arange(1, 30)[:, None]
    phases = random.uniform(0, 2 * np.pi, tones.shape)
    u = (np.sin(2 * np.pi * tones * np.arange(steps) / steps + phases) / tones**0.3).sum(axis=0)
    u = (2.8 + u / u.std()).clip(0).round(2)
    y, upper, lower = np.zeros(steps), 5.0, 5.0
    for t in range(steps):
        y[t] = lower + 0.02 * random.normal()
        upper = max(upper + 0.16 * u[t] - 0.19 * upper**0.5 + 0.01 * random.normal(), 0)
        spilled, upper = max(upper - 9, 0), min(upper, 9)
        lower = np.clip(lower + 0.25 * upper**0.5 - 0.25 * lower**0.5 + 0.6 * spilled, 0, 9)
    return u, y


PLANTS = {
    f.__name__: f
    for f in (friction, friction_under_control, magnitude, drifting, lightly_damped, tanks)
}


def records(name, seed):
    """A training record and a test record, of a simulated plant or from a real one's file."""
    if name in PLANTS:
        random = np.random.default_rng(seed)
        return PLANTS[name](random), PLANTS[name](random)
    table = pd.read_csv(name)
    if "uEst" in table:  # Cascaded Tanks
        return table[["uEst", "yEst"]].to_numpy().T, table[["uVal", "yVal"]].to_numpy().T
    return np.split(table[["q", "th"]].to_numpy().T, [3000], axis=1)  # the heat exchanger


def rmse(a, b, first=HISTORY):
    return float(np.sqrt(np.nanmean((a - b)[first:] ** 2)))


def best_arx(u, y):
    """Of the order that Akaike's criterion prefers."""

    def fitted(order):
        model = rb.models.AR(order, input_delays=order)
        loss = model.identify(u[20 - order :], y[20 - order :])["loss"][0]
        return len(y) * np.log(loss) + 4 * order, order, model

    return min(map(fitted, (1, 2, 3, 4, 6, 10, 20)))[-1]


def scores(model, arx, u, y):
    runs = [rmse(m.simulate(u, y[:HISTORY]), y) / y.std() for m in (model, arx)]
    ahead = [[rmse(m.predict_ahead(u, y, k), y, HISTORY + k) for k in LEADS] for m in (model, arx)]
    offset = np.nanmean((y + y.std() / 2 - model.predict_ahead(u, y + y.std() / 2, 20))[100:])
    within = []
    for t in np.linspace(HISTORY, len(y) - 20, 60).astype(int):
        _, lower, upper = model.forecast(u[:t][-300:], y[:t][-300:], 20, u[t : t + 20], level=0.9)
        within.append((lower <= y[t : t + 20]) & (y[t : t + 20] <= upper))
    return *runs, *np.divide(*ahead), float(offset / (y.std() / 2)), float(np.mean(within))


def main():
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("plants", nargs="*", default=list(PLANTS), help="names, or CSV files")
    flags.add_argument("--seeds", type=int, nargs="+", default=[11, 12, 13])
    flags.add_argument("--seconds", type=float, default=60)
    flags.add_argument("--verbose", action="store_true")
    args = flags.parse_args()
    warnings.simplefilter("ignore")
    leads = (f"{k} ahead, over ARX" for k in LEADS)
    harness.header("Plant", "Seed", "Free run", "That of ARX", *leads, "Offset left", "Coverage")
    for name in args.plants:
        for seed in args.seeds:
            keras.utils.set_random_seed(seed)
            record, test = records(name, seed)
            model = rb.models.select(*record, seconds=args.seconds, verbose=args.verbose)
            harness.row(name, seed, *scores(model, best_arx(*record), *test))


if __name__ == "__main__":
    main()
