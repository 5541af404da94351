"""The records that `select` was given, made ready to fit models to and to judge them on."""

import math

import keras
import numpy as np

from keras_rnnbook.data.outliers import ErrorCodes
from keras_rnnbook.data.scaling import fixed_moments, varies
from keras_rnnbook.sysid.estimation.fitting import MAX_HORIZON, SERIES_HORIZON
from keras_rnnbook.sysid.preparation import cleaning, records
from keras_rnnbook.sysid.preparation.records import Records
from keras_rnnbook.sysid.preparation.signals import (
    Pair,
    concatenate_parts,
    count_steps,
    interpolate_gaps,
    needs_float64,
    slices_between,
)
from keras_rnnbook.sysid.search.structure import estimate_structure
from keras_rnnbook.sysid.search.validation import Segment, ValidationSet, hold_out

_MIN_STEPS = 100
_MIN_PART_STEPS = 20
_SHORT_RECORD = 4000  # steps
# A run starts from so much history. If under a quarter of the steps have their outputs, it gets
# more in proportion, up to ten times as much.
_HISTORY_STEPS = 50
_STEPS_PER_READING = 4
_MAX_HISTORY_FACTOR = 10
_FITTED_RUN_STEPS = 256  # The runs are short, so that no one start decides how well a model fits.
_MAX_BRIDGED_GAP = 8  # steps


class Experiment:
    """The cleaned records, split for training and validation.

    Attributes:
        columns: The descriptions of the inputs and of the outputs.
        parts: All parts, in the user's units.
        scaled_parts: The same in scaled units.
        training_parts: What is left of `parts` without the held-out segments.
        held_out: The validation set of those segments.
        unseen: Runs on inputs that were never applied, which show whether a model diverges.
        across_gaps: Runs across short gaps, or None unless gaps leave only short parts.
        history_steps: The steps of history that every run has, which limits a model's lags.
        structure: The first guess at the dead times and orders.
        measured_share: The share of the steps at which all outputs were measured.
    """

    def __init__(self, u: Records | None, y: Records, error_codes: ErrorCodes = None) -> None:
        recordings, inputs, outputs = cleaning.read_for_identification(u, y, error_codes)
        self.columns = inputs, outputs
        self.input_count = inputs.width
        self.output_count = outputs.width
        self.horizon = SERIES_HORIZON if u is None else MAX_HORIZON
        self.parts = records.usable_parts(
            recordings,
            _MIN_PART_STEPS,
            allow_missing_outputs=True,
            limit_name="the shortest that can be judged",
        )
        self.steps = count_steps(self.parts)
        self.is_short = is_short(self.steps)
        if self.steps < _MIN_STEPS:
            raise ValueError(
                f"Expected at least {_MIN_STEPS} rows, since a part is held out. Received "
                f"{self.steps}. Use a longer record, or `rb.models.AR`."
            )
        self.training_parts, held_out = hold_out(self.parts, history_steps=0)
        _check_outputs_measured("training", [part_y for _, part_y in self.training_parts])
        _check_outputs_measured("held-out", [segment.y for segment in held_out])

        all_u, all_y = concatenate_parts(self.parts)
        u_mean, u_scale = fixed_moments(all_u)
        y_mean, y_scale = fixed_moments(all_y)
        self.scaled_parts = [
            ((part_u - u_mean) / u_scale, (part_y - y_mean) / y_scale)
            for part_u, part_y in self.parts
        ]
        self.dtype = "float64" if needs_float64(self.parts) else keras.config.floatx()
        self.measured_share = float(np.mean(~np.isnan(all_y).any(axis=1)))

        structure = estimate_structure(self.scaled_parts)
        segments = self._held_out_segments(max(structure.dead_times))
        self.history_steps = min(segment.history_steps for segment in segments)
        self.structure = structure.limit_to(self.history_steps)
        output_scale = np.where(varies(all_y), y_scale, np.inf)
        self.held_out = ValidationSet(segments, self.horizon, output_scale)
        self.unseen = self._make_runs(self.parts, self.horizon).with_unseen_inputs()
        self.across_gaps = self._runs_across_gaps(recordings)

    def fitted_runs(self, parts: list[Pair]) -> ValidationSet:
        """Return the runs that score a model on parts that it was fitted to."""
        return self._make_runs(parts, min(self.horizon, _FITTED_RUN_STEPS))

    def _held_out_segments(self, dead_time: int) -> list[Segment]:
        """Return the held-out segments, with the history that a model of this plant needs."""
        density = max(_STEPS_PER_READING * self.measured_share, 1 / _MAX_HISTORY_FACTOR)
        wanted = max(_HISTORY_STEPS * math.ceil(1 / density), dead_time + _HISTORY_STEPS // 2)
        _, segments = hold_out(self.parts, wanted)
        # One short recording must not limit the lags of all.
        longest = max(segment.history_steps for segment in segments)
        return [segment for segment in segments if segment.history_steps > longest / 2]

    def _runs_across_gaps(self, recordings: list[Pair]) -> ValidationSet | None:
        """Return runs across short gaps, if the parts are too short to show a model's drift."""
        parts = records.split_at_gaps(recordings, allow_missing_outputs=True)
        bridged = [(_bridge_short_gaps(u), y) for u, y in recordings]
        bridged_parts = records.split_at_gaps(bridged, allow_missing_outputs=True)
        if len(parts) > max(len(bridged_parts), self.steps / _FITTED_RUN_STEPS):
            return self._make_runs(bridged_parts, self.horizon)
        return None

    def _make_runs(self, parts: list[Pair], horizon: int) -> ValidationSet:
        """Return runs on the parts that are long enough, or else on the held-out segments."""
        history = self.history_steps
        segments = [Segment(u, y, history) for u, y in parts if len(y) > history]
        return ValidationSet(segments or self.held_out.segments, horizon, self.held_out.scale)


def is_short(steps: int) -> bool:
    """Return whether a record of this length is cheap to fit, and easy to overfit."""
    return steps < _SHORT_RECORD


def _check_outputs_measured(name: str, outputs: list[np.ndarray]) -> None:
    if np.isnan(np.concatenate(outputs)).all(axis=0).any():
        raise ValueError(
            "Expected each output to be measured throughout the records. One has no value "
            f"in the {name} parts. Cut the records to where it has, or use `StateSpace`."
        )


def _bridge_short_gaps(u: np.ndarray) -> np.ndarray:
    """Return the inputs with straight lines through their short gaps."""
    bridged = interpolate_gaps(u)
    is_complete = ~np.isnan(u).any(axis=1, keepdims=True)
    for gap in slices_between(is_complete):
        if gap.stop - gap.start > _MAX_BRIDGED_GAP:
            bridged[gap] = np.nan
    return bridged
