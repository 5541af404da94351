"""Each cell's equations, for one step of one sequence: `(weights, x, state) -> state`."""

import numpy as np


def sigmoid(z):
    return 1 / (1 + np.exp(-z))


def softmax(z):
    e = np.exp(z - z.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def standardise(z):
    return (z - z.mean()) / np.sqrt(z.var() + 1e-3)


def finish(z, bias, gain):
    return z + bias if gain is None else gain * standardise(z) + bias


def srn(weights, x, state):
    w, u, b, gain = [*weights, None][:4]
    return [np.tanh(finish(x @ w + state[0] @ u, b, gain))]


def lstm(weights, x, state):
    """An `h` that is narrower than `c` means that the last weight is a projection."""
    *weights, p = weights if len(state[0]) < len(state[1]) else [*weights, np.eye(len(state[0]))]
    (w, u, b, gain), (h, c) = [*weights, None][:4], state
    i, f, g, o = np.split(finish(x @ w + h @ u, b, gain), 4)
    c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
    return [sigmoid(o) * np.tanh(c) @ p, c]


def gru(weights, x, state):
    """Two rows of biases mean that the reset comes after the product."""
    (w, u, b, gain), (h,) = [*weights, None][:4], state
    after, n = b.ndim == 2, 2 * len(h)
    b, inner = b if after else (b, np.zeros_like(b))
    gains = (None, None) if gain is None else (gain[:n], gain[n:])
    z, r = np.split(sigmoid(finish(x @ w[:, :n] + h @ u[:, :n] + inner[:n], b[:n], gains[0])), 2)
    fed_back = r * (h @ u[:, n:] + inner[n:]) if after else (r * h) @ u[:, n:]
    return [z * h + (1 - z) * np.tanh(finish(x @ w[:, n:] + fed_back, b[n:], gains[1]))]


def lru(weights, x, state):
    (b, nu, theta, log_gamma, *_), n = weights, len(state[0])
    h = np.exp(-np.exp(nu) + 1j * np.exp(theta)) * (state[0] + 1j * state[1])
    h = h + np.exp(log_gamma) * (x @ (b[:, :n] + 1j * b[:, n:]))
    return [h.real, h.imag]


def lru_output(weights, x, state):
    (c, d, bias), n = weights[4:], len(state[0])
    return ((state[0] + 1j * state[1]) @ (c[:n] - 1j * c[n:])).real + x @ d + bias


def mingru(weights, x, state):
    gate, candidate = np.split(x @ weights[0] + weights[1], 2)
    return [(1 - sigmoid(gate)) * state[0] + sigmoid(gate) * np.tanh(candidate)]


def taps(history, lags):
    """`history[k]` is the signal k steps ago. Nested lags hold one list for each channel."""
    if lags and not isinstance(lags[0], int):
        return [history[k][channel] for channel, own in enumerate(lags) for k in own]
    return [value for k in lags for value in history[k]]


def tdnn(weights, x, state, lags):
    w, b = weights
    history = np.vstack([x, state[1].reshape(-1, len(x))])
    return [np.tanh(taps(history, lags) @ w + b), history[:-1].ravel()]


def narx(weights, x, state, input_lags, output_lags, measured=None):
    inputs = np.vstack([x, state[1].reshape(-1, len(x))])
    outputs = np.vstack([np.full_like(state[0], np.nan), state[2].reshape(-1, len(state[0]))])
    hidden = phi = np.array(taps(inputs, input_lags) + taps(outputs, output_lags))
    *layers, (w_out, b_out) = zip(weights[::2], weights[1::2], strict=False)
    for w, b in layers:
        hidden = np.tanh(hidden @ w + b)
    y = hidden @ w_out + b_out + (phi @ weights[-1] if len(weights) % 2 else 0)
    outputs[0] = y if measured is None else measured
    return [y, inputs[:-1].ravel(), outputs[:-1].ravel()]


def oscillator(weights, x, state):
    (w, u, damping, rate, mix, mix_bias), (h, v) = weights, state
    v = sigmoid(damping) * v + np.tanh(np.tanh(x @ w) + h @ u)
    return [np.tanh(v @ u.T + rate * (v @ mix + mix_bias)), v]


def leaky(weights, x, state):
    (w, u), (h,) = weights, state
    return [0.5 * h + 0.5 * np.tanh(x @ w + h @ u)]
