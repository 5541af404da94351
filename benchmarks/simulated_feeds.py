"""Simulated feeds, on which the forecaster's settings were chosen."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.signal import lfilter


class Feed(NamedTuple):
    rows: np.ndarray  # (time, channels); the first channel is scored
    horizon: int
    start: int  # the first row that is scored
    seasons: tuple = ()  # the true ones, which only the baselines are told
    known: np.ndarray | None = None
    times: pd.Index | None = None


def _noise(random, size, pole=0.0):
    return lfilter([np.sqrt(1 - pole**2)], [1, -pole], random.normal(size=size))


def _shape(random, period, size):
    waves = np.arange(1, min(period // 2, 6) + 1)[:, None]
    phases, heights = random.uniform(0, 7, waves.shape), random.uniform(0.3, 1, waves.shape) / waves
    y = (heights * np.sin(2 * np.pi * waves * np.arange(size) / period + phases)).sum(axis=0)
    return y / y.std()


def _held(random, size, hold):
    return random.uniform(-1, 1, size).repeat(random.integers(1, 2 * hold, size))[:size]


def _dates(size, step):
    return pd.date_range("2021-01-04", periods=size, freq=step)


def traffic(random, size=3600):
    weekend = np.arange(size) // 48 % 7 > 4
    y = np.where(weekend, 0.8 * _shape(random, 48, size), _shape(random, 48, size))
    y = 100 * np.exp(0.5 * y + 0.06 * _noise(random, size, 0.97) + 0.04 * _noise(random, size))
    return Feed(y[:, None], 48, 1000, (48, 336), times=_dates(size, "30min"))


def traffic_without_times(random):
    return traffic(random)._replace(times=None, horizon=12)


def monthly_sales(random, size=132):
    trend = np.cumsum(0.008 + 0.015 * random.normal(size=size))
    season = 0.13 * _shape(random, 12, size) + 0.04 * np.resize(random.normal(size=12), size)
    y = 100 * np.exp(trend + season + 0.02 * _noise(random, size))
    return Feed(y[:, None], 1, 48, (12,), times=_dates(size, "MS"))


def monthly_without_times(random):
    return monthly_sales(random, 180)._replace(times=None, horizon=6)


def quarterly(random, size=80):
    y = 50 + np.cumsum(0.4 + random.normal(size=size)) + 4 * np.resize(random.normal(size=4), size)
    return Feed(y[:, None], 2, 30, (4,), times=_dates(size, "QS"))


def shop(random, size=1100):
    offer = (random.uniform(size=size + 7) < 0.08) * 1.0
    level = 0.3 * _shape(random, 7, size) + 0.2 * _shape(random, 365, size) + 0.5 * offer[:size]
    y = random.poisson(60 * np.exp(level + 0.1 * _noise(random, size, 0.9))) * 1.0
    return Feed(y[:, None], 7, 200, (7,), offer[:, None], _dates(size, "D"))


def temperature(random, size=2500):
    y = 12 + 8 * np.sin(np.arange(size) * 2 * np.pi / 365.25) + 3 * _noise(random, size, 0.7)
    return Feed(y[:, None], 3, 500, (365,), times=_dates(size, "D"))


def heater(random, size=2500):
    u = _held(random, size + 6, 8)
    y = lfilter([0, 0, 0.1, 0.08], np.poly([0.85, 0.5]), u + 0.15 * u**2)[:size]
    y += 60 + 0.1 * _noise(random, size, 0.98) + 0.04 * _noise(random, size)
    return Feed(y[:, None], 6, 400, (), u[:, None])


def linear_plant(random, size=800):
    u = random.normal(size=(size + 4, 2))
    y = lfilter([0, 1], [1, -1.2, 0.6], u @ [1, -0.5] + 0.1 * random.normal(size=size + 4))
    return Feed(y[:size, None], 4, 200, (), u)


def river(random, size=2500):
    upstream = _noise(random, size + 3, 0.9)
    y = upstream[:size] + 0.3 * _noise(random, size, 0.5)
    return Feed(np.c_[y, upstream[3:], _noise(random, size, 0.8)], 2, 400)


def pollution(random, size=2500):
    weather, daily = _noise(random, size, 0.93), _shape(random, 24, size)
    y = np.exp(0.45 * daily * (1 - 0.5 * (np.arange(size) // 24 % 7 > 4)) + 0.45 * weather)
    y *= np.exp(0.12 * _noise(random, size))
    others = np.c_[
        50 * np.sqrt(y) + 5 * _noise(random, size, 0.6), 15 + 4 * np.roll(daily, 3) + weather
    ]
    return Feed(np.c_[y, others], 1, 500, (24, 168), times=_dates(size, "h"))


def server(random, size=3000):
    y = 5 + 0.5 * np.round(random.normal(size=size))
    y[100::288] += random.uniform(20, 40, len(y[100::288]))
    y += (random.uniform(size=size) < 0.002) * random.uniform(5, 30, size)
    return Feed(y[:, None], 12, 500, (288,), times=_dates(size, "5min"))


def walk(random, size=2000):
    return Feed(100 + random.standard_t(4, (size, 1)).cumsum(axis=0), 5, 300)


def short_noise(random, size=120):
    return Feed(10 + _noise(random, size, 0.5)[:, None], 1, 40)


def regimes(random, size=2500):
    y = 8 * _held(random, size, 300) + _noise(random, size, 0.6) + _shape(random, 24, size)
    return Feed(y[:, None], 6, 400, (24,))


def substation(random, size=6000):
    """Loads that are switched to other levels, and a meter that sticks for days."""
    channels = []
    for _ in range(3):
        y = 0.6 * _shape(random, 24, size) * (1 + 0.6 * _held(random, size, 500))
        y += 0.7 * _noise(random, size, 0.97) + 0.4 * _noise(random, size, 0.3)
        y += 4 * _held(random, size, 400) ** 3
        y += 8 * (_held(random, size, 30) > 0.97)
        channels.append(np.where(_held(random, size, 100) > 0.8, 0, 10 + y))
    return Feed(np.transpose(channels), 24, 1500, (24, 168), times=_dates(size, "h"))


def odd_period(random, size=4000):
    y = np.resize(_noise(random, 517, 0.8), size) + 0.4 * _noise(random, size, 0.5)
    return Feed(y[:, None], 10, 1500, (517,))


def mackey_glass(random, size=3000):
    y = list(1.2 + 0.1 * random.normal(size=18))
    for _ in range(3 * size + 300):
        y.append(0.9 * y[-1] + 0.2 * y[-18] / (1 + y[-18] ** 10))
    return Feed((np.array(y[::3][-size:]) + 0.01 * _noise(random, size))[:, None], 6, 1000)


def henon(random, size=3000):
    y = list(0.1 * random.uniform(size=2))
    for _ in range(size + 50):
        y.append(1 - 1.4 * y[-1] ** 2 + 0.3 * y[-2])
    return Feed((np.array(y[-size:]) + 0.02 * _noise(random, size))[:, None], 1, 1000)


def threshold(random, size=3000):
    y = [0.0]
    for shock in 0.4 * random.normal(size=size - 1):
        y.append((1.2 + 0.5 * y[-1] if y[-1] < 0 else -0.9 * y[-1] + 1.5 * (y[-1] < 1)) + shock)
    return Feed(np.array(y)[:, None], 1, 1000)


def valve(random, size=3000):
    u = _held(random, size + 3, 3)
    y = lfilter([0, 0.5], [1, -0.6], np.tanh(4 * u) + u**2)[:size] + 0.05 * _noise(random, size)
    return Feed(y[:, None], 3, 1000, (), u[:, None])


def narma(random, size=3000):
    u, y = random.uniform(0, 0.5, size + 1), np.zeros(size)
    for t in range(5, size):
        y[t] = y[t - 1] * (0.3 + 0.05 * y[t - 5 : t].sum()) + 1.5 * u[t - 1] * u[t - 5] + 0.1
    return Feed((y + 0.003 * _noise(random, size))[:, None], 1, 1000, (), u[:, None])


def cooling_load(random, size=3000):
    heat = 18 + 4 * _shape(random, 24, size + 6) + 6 * _noise(random, size + 6, 0.95)
    y = 50 + 3 * abs(heat[:size] - 18) + _noise(random, size, 0.5)
    return Feed(y[:, None], 6, 1000, (24,), heat[:, None], _dates(size, "h"))


ORDINARY = [
    *[traffic, traffic_without_times, monthly_sales, monthly_without_times, quarterly, shop],
    *[temperature, heater, linear_plant, river, pollution, server, walk, short_noise, regimes],
    *[substation, odd_period],
]
NONLINEAR = [mackey_glass, henon, threshold, valve, narma, cooling_load]
