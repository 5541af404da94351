"""Starts a state-space model as a position that a force drives against dry friction.

The states are the position `p`, the speed `v`, and any lags of the inputs. Without friction the
next speed would be `z = a v + b u + d`. With it, that is `relu(z - c) - relu(-z - c)`, which is
zero while the force is below `c`. Nothing reads `p`, so the network models differences of `y`.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from keras_rnnbook.sysid.estimation.structured import (
    CONSTANT_ROW,
    CORNER_UNITS,
    HIDDEN_SPREAD,
    OUTPUT_COLUMN,
    InitialGuess,
    StructuredFit,
    StructureWeights,
    first_order_responses,
)
from keras_rnnbook.sysid.estimation.subspace import SPARE_POLES, regress
from keras_rnnbook.sysid.preparation.signals import Pair, fill_gaps

_POSITION_COLUMN, _SPEED_COLUMN = 1, 2
_SMOOTHING_WIDTHS = (1, 3, 7, 15, 31, 63, 127)  # of the windows that smooth the speed
_MIN_WINDOWS_PER_PART = 20
_GUESSES = 3
_MIN_SPEED = 0.1  # times the RMS speed. A slower mass may be stuck, and is left out.
_SAMPLES_PER_REGRESSOR = 10
_MIN_SPEED_UNIT = 1e-12
_MIN_ACCELERATION = 1e-9
# The structure is tried if the regression explains this share of the acceleration, and the output
# changes by less than so many standard deviations in a step.
_MIN_EXPLAINED = 0.3
_MAX_SPEED_UNIT = 0.2
# These two are shares of the RMS acceleration.
_MIN_FRICTION = 0.01
_LINEAR_SPREAD = 0.1
# The spreads of the weights of the further states.
_LAG_GAIN_SPREAD = 0.1
_LAG_POLE_SPREAD = 0.05


class MotionRegression(NamedTuple):
    """A regression of the acceleration on the force, the smoothed speed and its direction."""

    explained: float  # the share of the acceleration's mean square
    speed_unit: float  # the RMS change of position in a step
    acceleration: float  # the RMS change of speed in a step
    coefficients: np.ndarray  # b, then a - 1, -c and d
    speeds: list[np.ndarray]  # for each part, in that unit


class FrictionFit(StructuredFit):
    """A fit that starts from a mass with viscous and dry friction."""

    has_integrator = True

    @staticmethod
    def suits(parts: Sequence[Pair]) -> bool:
        return any(
            motion.explained > _MIN_EXPLAINED and motion.speed_unit < _MAX_SPEED_UNIT
            for motion in _regress_for_each_width(parts)
        )

    def initial_guesses(self, parts: Sequence[Pair], units: int) -> Iterator[InitialGuess]:
        for motion in _regress_for_each_width(parts)[:_GUESSES]:
            guess = self._guess_mass(parts, motion, units)
            self._add_input_lags(guess, parts)
            yield guess

    def _guess_mass(
        self, parts: Sequence[Pair], motion: MotionRegression, units: int
    ) -> InitialGuess:
        """Return a guess with the position and the speed as its first two states."""
        input_count = parts[0][0].shape[1]
        position_row = input_count
        speed_row = input_count + 1
        centre = StructureWeights.zeros(input_count, self.order, units)
        spread = StructureWeights.zeros(input_count, self.order, units)
        *force_gains, viscous_term, dry_term, bias = motion.coefficients

        # The corner units give the next speed. The others start at random, and add nothing yet.
        z = np.zeros(len(centre.hidden))
        z[:input_count] = force_gains
        z[speed_row] = np.clip(1 + viscous_term, 0, 1)
        z[CONSTANT_ROW] = bias
        friction = max(-dry_term, _MIN_FRICTION * motion.acceleration)
        centre.hidden[:, :CORNER_UNITS] = np.outer(z, [1, -1])
        centre.hidden[CONSTANT_ROW, :CORNER_UNITS] -= friction
        spare_shape = len(z), units - CORNER_UNITS
        centre.hidden[:, CORNER_UNITS:] = self.random.normal(0, HIDDEN_SPREAD, spare_shape)
        centre.output[:CORNER_UNITS, _SPEED_COLUMN] = [1, -1]
        spread.hidden[:, :CORNER_UNITS] = motion.acceleration
        spread.hidden[:, CORNER_UNITS:] = HIDDEN_SPREAD
        spread.linear[:, _SPEED_COLUMN] = _LINEAR_SPREAD * motion.acceleration
        spread.output[CORNER_UNITS:, _SPEED_COLUMN] = motion.acceleration

        # The position is the output, and moves by the mean of the speed and the next speed.
        half_step = motion.speed_unit / 2
        centre.linear[position_row, [OUTPUT_COLUMN, _POSITION_COLUMN]] = 1
        centre.linear[speed_row, _POSITION_COLUMN] = half_step
        centre.output[:CORNER_UNITS, _POSITION_COLUMN] = [half_step, -half_step]
        spread.linear[speed_row, [OUTPUT_COLUMN, _POSITION_COLUMN]] = motion.speed_unit
        # Nothing else reads the position.
        centre.hidden[position_row] = 0
        spread.hidden[position_row] = 0
        spread.linear[position_row] = 0

        pairs = zip(parts, motion.speeds, strict=True)
        return InitialGuess(centre, spread, [np.c_[fill_gaps(y), speed] for (_, y), speed in pairs])

    def _add_input_lags(self, guess: InitialGuess, parts: Sequence[Pair]) -> None:
        """Make each further state a first-order lag of a random mixture of the inputs."""
        input_count = parts[0][0].shape[1]
        count = self.order - 2
        rows = slice(input_count + 2, CONSTANT_ROW)
        columns = slice(_SPEED_COLUMN + 1, None)
        poles = np.linspace(*SPARE_POLES, count)
        mixtures = self.random.normal(size=(input_count, count)) / np.sqrt(input_count)
        guess.centre.linear[:input_count, columns] = mixtures * (1 - poles)
        guess.spread.linear[:input_count, columns] = _LAG_GAIN_SPREAD * (1 - poles)
        guess.centre.linear[rows, columns] = np.diag(poles)
        guess.spread.linear[rows, columns] = _LAG_POLE_SPREAD * np.eye(count)
        for i, (u, _) in enumerate(parts):
            lagged = (first_order_responses(u, poles).real * mixtures.T).sum(axis=2)
            guess.states[i] = np.c_[guess.states[i], lagged]


def _regress_for_each_width(parts: Sequence[Pair]) -> list[MotionRegression]:
    """Return a regression for each width of smoothing, the best first.

    A wide window removes the noise, but also what the force does.
    """
    max_width = max(len(y) for _, y in parts) / _MIN_WINDOWS_PER_PART
    widths = [width for width in _SMOOTHING_WIDTHS if width == 1 or width < max_width]
    regressions = [_regress_motion(parts, width) for width in widths]
    return sorted(regressions, key=lambda motion: -motion.explained)


def _regress_motion(parts: Sequence[Pair], width: int) -> MotionRegression:
    speeds = [_smooth(np.gradient(fill_gaps(y)[:, 0]), width) for _, y in parts]
    speed_unit = max(_rms(np.concatenate(speeds)), _MIN_SPEED_UNIT)
    speeds = [speed / speed_unit for speed in speeds]

    tables = []
    for (u, _), speed in zip(parts, speeds, strict=True):
        forces = np.column_stack([_smooth(channel, width) for channel in u.T])
        motion = np.c_[speed, _smooth(np.sign(speed), width), np.ones(len(u))]
        # A force is held through a step, while the motion is taken at the step's middle.
        table = np.c_[forces[:-1], (motion[:-1] + motion[1:]) / 2, np.diff(speed)]
        is_moving = abs(speed[1:]) > _MIN_SPEED
        tables.append(table[is_moving][width:-width])
    regressors, accelerations = np.split(np.concatenate(tables), [-1], axis=1)
    if len(regressors) < _SAMPLES_PER_REGRESSOR * regressors.shape[1]:
        return MotionRegression(0.0, speed_unit, 1.0, np.zeros(regressors.shape[1]), speeds)

    coefficients = regress(regressors, accelerations)
    acceleration = max(_rms(accelerations), _MIN_ACCELERATION)
    squared_error = float(np.mean((accelerations - regressors @ coefficients) ** 2))
    explained = 1 - squared_error / acceleration**2
    return MotionRegression(explained, speed_unit, acceleration, coefficients[:, 0], speeds)


def _smooth(x: np.ndarray, width: int) -> np.ndarray:
    """Return the moving average of one channel under a Hann window of an odd width."""
    window = np.hanning(width + 2)[1:-1]
    return np.convolve(np.pad(x, width // 2, "edge"), window / window.sum(), "valid")


def _rms(x: np.ndarray) -> float:
    return float(np.sqrt(np.mean(x**2)))
