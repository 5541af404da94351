"""Simulated plants, each as `(u, y)` without noise."""

import numpy as np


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
