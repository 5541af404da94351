"""Simulated plants, each as `(u, y)` without noise."""

import numpy as np
from scipy.signal import lfilter


def narma10(steps, seed):
    u, y = np.random.default_rng(seed).uniform(0, 0.5, steps + 50), np.zeros(steps + 50)
    for t in range(10, len(y)):
        memory = 0.3 * y[t - 1] + 0.05 * y[t - 1] * y[t - 10 : t].sum()
        y[t] = memory + 1.5 * u[t - 1] * u[t - 10] + 0.1
    return u[50:], y[50:]


def duffing(steps, seed):
    """`x'' + 0.4 x' + x + 0.5 x³ = u`, by Runge–Kutta, with the force held for 0.5 s."""
    u, y = np.random.default_rng(seed).uniform(-1.5, 1.5, steps), np.zeros(steps)
    z, h = 0j, 0.25  # position + i · velocity

    def slope(z, force):
        return complex(z.imag, force - 0.4 * z.imag - z.real - 0.5 * z.real**3)

    for t, force in enumerate(u.tolist()):
        y[t] = z.real
        for _ in range(2):
            a = slope(z, force)
            b = slope(z + h / 2 * a, force)
            c = slope(z + h / 2 * b, force)
            z += h / 6 * (a + 2 * b + 2 * c + slope(z + h * c, force))
    return u, y


def coupled(steps, seed):
    """Two inputs and two outputs; the second input acts after a dead time of three steps."""
    u, y = np.random.default_rng(seed).uniform(-1, 1, (steps, 2)), np.zeros((steps, 2))
    for t in range(3, steps):
        a, b = y[t - 1]
        y[t, 0] = 0.7 * a + 0.3 * np.sin(b) + np.tanh(2 * u[t - 1, 0])
        y[t, 1] = 0.6 * b - 0.4 * a / (1 + a * a) + u[t - 3, 1] + 0.5 * u[t - 3, 1] ** 2
    return u, y


def noisy(y, share, seed):
    """With measurement noise, as a share of each column's standard deviation."""
    return y + share * y.std(axis=0) * np.random.default_rng([seed, 1]).normal(size=y.shape)


def held(random, steps, hold, low=-1.0, high=1.0):
    """Random levels, each held for up to twice `hold` steps."""
    lengths = random.integers(1, 2 * hold + 1, steps)
    return random.uniform(low, high, steps).repeat(lengths)[:steps]


def hysteresis(steps, seed):
    """A mass on a Bouc–Wen spring."""
    u, y = held(np.random.default_rng(seed), steps, 4, -2, 2), np.zeros(steps)
    x = v = z = 0.0
    for t, force in enumerate(u.tolist()):
        y[t] = x
        for _ in range(5):
            v += 0.08 * (force - 0.3 * v - 0.4 * x - z)
            x, z = x + 0.08 * v, z + 0.08 * (1.5 * v - 1.2 * abs(v) * z - 0.3 * v * abs(z))
    return u, y


def resonances(steps, seed):
    """Two modes with 1% and 2% damping, behind an actuator that saturates."""
    u = np.random.default_rng(seed).normal(size=steps)
    poles = np.exp(np.array([0.3, 1.1]) * (1j - np.array([0.01, 0.02])))
    modes = (lfilter([0, 1], np.poly([p, p.conj()]).real, np.tanh(u)) for p in poles)
    return u, sum(gain * mode for gain, mode in zip((0.2, 1), modes, strict=True))


def exchanger(steps, seed):
    """A valve, a dead time of twelve steps and two lags. The output is near 1,000."""
    u = held(np.random.default_rng(seed), steps + 100, 10, 0, 1)
    y = lfilter([0] * 12 + [0.02], np.poly([0.9, 0.8]), u**2)
    return u[100:], 1000 + 40 * y[100:]


def sliding(steps, seed):
    """The position of a mass that a force drives against viscous and dry friction."""
    u, y = held(np.random.default_rng(seed), steps, 20), np.zeros(steps)
    position = speed = 0.0
    for t, force in enumerate(u.tolist()):
        y[t] = position
        for _ in range(5):
            free = speed + 0.004 * (force - 2 * speed - 0.03)
            speed = np.sign(free) * max(abs(free) - 0.004 * 0.25, 0)
            position += 0.004 * speed
    return u, y


def rectified(steps, seed):
    """A resonant drive whose sensor ignores the direction."""
    u, poles = held(np.random.default_rng(seed), steps, 4), np.poly([0.7, 0.8 + 0.4j, 0.8 - 0.4j])
    return u, abs(lfilter([0, poles.sum()], poles, u))
