"""Starts a state-space model as a position that a force drives against dry friction.

The states are the position `p`, the speed `v`, and any lags of the inputs. Without friction the
next speed would be `z = a v + b u + d`. With it, that is `relu(z - c) - relu(-z - c)`, which is
zero while the force is below `c`. Nothing reads `p`, so the network models differences of `y`.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from keras_rnnbook.sysid.estimation import subspace
from keras_rnnbook.sysid.estimation.fitting import interpolated
from keras_rnnbook.sysid.estimation.structured import Guess, StructuredFit, Weights, responses
from keras_rnnbook.sysid.preparation.records import Pair

_WIDTHS, _TRIED = (1, 3, 7, 15, 31, 63, 127), 3  # of the windows that smooth the differences
_OUTPUT, _POSITION, _SPEED = range(3)  # the columns of the weights
_MOVING = 0.1  # of the usual speed
_EXPLAINED = 0.3  # of the acceleration's variance


class Motion(NamedTuple):
    """A regression of the acceleration on the smoothed speed, the force and the direction."""

    explained: float
    pace: float  # the RMS change of position in a step, which is the unit of speed
    acceleration: float  # the RMS change of speed
    drive: np.ndarray  # b, then a - 1, -c and d
    speeds: list[np.ndarray]


class FrictionFit(StructuredFit):
    integrates = True

    @staticmethod
    def suits(parts: Sequence[Pair]) -> bool:
        return any(
            motion.explained > _EXPLAINED and motion.pace < 0.2 for motion in _motions(parts)
        )

    def guesses(self, parts: Sequence[Pair], units: int) -> Iterator[Guess]:
        for motion in _motions(parts)[:_TRIED]:
            guess = self._mass(parts, motion, units)
            self._add_lags(guess, parts)
            yield guess

    def _mass(self, parts: Sequence[Pair], motion: Motion, units: int) -> Guess:
        """The first two units give the next speed. Any others start at random, and silent."""
        inputs = parts[0][0].shape[1]
        centre, spread = (Weights.zeros(inputs, self.order, units) for _ in range(2))
        position, speed, constant = inputs, inputs + 1, -1  # rows
        *force, damping, friction, bias = motion.drive
        size, half_step = motion.acceleration, motion.pace / 2

        z = np.r_[force, 0, np.clip(1 + damping, 0, 1), np.zeros(self.order - 2), bias]
        centre.hidden[:, :2] = np.outer(z, [1, -1])
        centre.hidden[constant, :2] -= max(-friction, 0.01 * size)
        centre.hidden[:, 2:] = self.random.normal(0, 0.5, (len(z), units - 2))
        spread.hidden[:] = np.r_[size, size, np.full(units - 2, 0.5)]
        centre.last[:2, _SPEED] = [1, -1]
        spread.linear[:, _SPEED] = 0.1 * size
        spread.last[2:, _SPEED] = size

        # The position moves by the mean of the speed and the next speed.
        centre.linear[position, [_OUTPUT, _POSITION]] = 1
        centre.linear[speed, _POSITION] = half_step
        centre.last[:2, _POSITION] = [half_step, -half_step]
        spread.linear[speed, [_OUTPUT, _POSITION]] = motion.pace
        centre.hidden[position] = spread.hidden[position] = spread.linear[position] = 0

        positions = (np.nan_to_num(interpolated(y)) for _, y in parts)
        return Guess(centre, spread, [np.c_[x] for x in zip(positions, motion.speeds, strict=True)])

    def _add_lags(self, guess: Guess, parts: Sequence[Pair]) -> None:
        """Makes each further state a first-order lag of a random mix of the inputs."""
        inputs, count = parts[0][0].shape[1], self.order - 2
        rows, columns = slice(inputs + 2, -1), slice(_SPEED + 1, None)
        poles = np.linspace(0.5, 0.9, count)
        mixes = self.random.normal(size=(inputs, count)) / np.sqrt(inputs)
        guess.centre.linear[:inputs, columns] = mixes * (1 - poles)
        guess.spread.linear[:inputs, columns] = 0.1 * (1 - poles)
        guess.centre.linear[rows, columns] = np.diag(poles)
        guess.spread.linear[rows, columns] = 0.05 * np.eye(count)
        for i, (u, _) in enumerate(parts):
            lags = (responses(u, poles).real * mixes.T).sum(axis=2)
            guess.states[i] = np.c_[guess.states[i], lags]


def _motions(parts: Sequence[Pair]) -> list[Motion]:
    """The best first. A wide window removes the noise, but also what the force does."""
    longest = max(len(y) for _, y in parts)
    found = [_motion(parts, width) for width in _WIDTHS if width == 1 or width < longest / 20]
    return sorted(found, key=lambda motion: -motion.explained)


def _motion(parts: Sequence[Pair], width: int) -> Motion:
    window = np.hanning(width + 2)[1:-1]

    def smoothed(x: np.ndarray) -> np.ndarray:
        return np.convolve(np.pad(x, width // 2, "edge"), window / window.sum(), "valid")

    speeds = [smoothed(np.gradient(np.nan_to_num(interpolated(y))[:, 0])) for _, y in parts]
    pace = max(float(np.sqrt(np.mean(np.concatenate(speeds) ** 2))), 1e-12)
    speeds, tables = [speed / pace for speed in speeds], []
    for (u, _), speed in zip(parts, speeds, strict=True):
        columns = [*map(smoothed, u.T), speed, smoothed(np.sign(speed)), np.ones(len(u))]
        table = np.column_stack(columns)
        table = np.c_[(table[:-1] + table[1:]) / 2, np.diff(speed)]
        table[:, : u.shape[1]] = np.column_stack(columns[: u.shape[1]])[:-1]
        tables.append(table[abs(speed[1:]) > _MOVING][width:-width])
    x, acceleration = np.split(np.concatenate(tables), [-1], axis=1)
    if len(x) < 10 * x.shape[1]:
        return Motion(0.0, pace, 1.0, np.zeros(x.shape[1]), speeds)
    drive = subspace.ridge(x, acceleration)
    size = max(float(np.sqrt(np.mean(acceleration**2))), 1e-9)
    explained = 1 - float(np.mean((acceleration - x @ drive) ** 2)) / size**2
    return Motion(explained, pace, size, drive[:, 0], speeds)
