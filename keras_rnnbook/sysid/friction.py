"""Starts a state-space model as a position that a force drives against dry friction.

The states are the position `p`, the speed `v`, and any lags of the inputs. Without friction the
next speed would be `z = a v + b u + d`. With it, that is `relu(z - c) - relu(-z - c)`, which is
zero while the force is below `c`. Nothing reads `p`, so the network models differences of `y`.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from keras_rnnbook.sysid import subspace
from keras_rnnbook.sysid.fitting import interpolated
from keras_rnnbook.sysid.records import Pair
from keras_rnnbook.sysid.structured import Guess, StructuredFit, Weights, responses

_WIDTHS, _TRIED = (1, 3, 7, 15, 31, 63, 127), 3  # of the windows that smooth the differences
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
    @staticmethod
    def suits(parts: Sequence[Pair]) -> bool:
        return any(
            motion.explained > _EXPLAINED and motion.pace < 0.2 for motion in _motions(parts)
        )

    def guesses(self, parts: Sequence[Pair], units: int) -> Iterator[Guess]:
        inputs, lags = parts[0][0].shape[1], self.order - 2
        p, v, poles = inputs, inputs + 1, np.linspace(0.5, 0.9, lags)
        for motion in _motions(parts)[:_TRIED]:
            centre, spread = (Weights.zeros(inputs, self.order, units) for _ in range(2))
            *force, damping, friction, bias = motion.drive
            size = motion.acceleration
            z = np.r_[force, 0, np.clip(1 + damping, 0, 1), np.zeros(lags), bias]
            centre.hidden[:, :2] = np.outer(z, [1, -1])
            centre.hidden[-1, :2] -= max(-friction, 0.01 * size)
            centre.hidden[:, 2:] = self.random.normal(0, 0.5, (len(z), units - 2))
            spread.hidden[:] = np.r_[size, size, np.full(units - 2, 0.5)]
            centre.hidden[p] = spread.hidden[p] = 0
            # The columns are y, then the next position and the next speed.
            centre.linear[p, :2] = 1
            centre.linear[v, 1], centre.last[:2, 1] = (
                motion.pace / 2,
                [motion.pace / 2, -motion.pace / 2],
            )
            centre.last[:2, 2] = [1, -1]
            spread.linear[v, :2] = motion.pace
            spread.linear[:, 2], spread.last[2:, 2] = 0.1 * size, size
            spread.linear[p] = 0
            mixes = self.random.normal(size=(inputs, lags)) / np.sqrt(inputs)
            centre.linear[:inputs, 3:], centre.linear[v + 1 : -1, 3:] = (
                mixes * (1 - poles),
                np.diag(poles),
            )
            spread.linear[v + 1 : -1, 3:] = 0.05 * np.eye(lags)
            spread.linear[:inputs, 3:] = 0.1 * (1 - poles)
            states = [
                np.c_[
                    np.nan_to_num(interpolated(y)),
                    speed,
                    (responses(u, poles).real * mixes.T).sum(axis=2),
                ]
                for (u, y), speed in zip(parts, motion.speeds, strict=True)
            ]
            yield Guess(centre, spread, states)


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
