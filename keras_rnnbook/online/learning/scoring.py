"""The running error and the intervals of one of a learner's outputs."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from keras_rnnbook.online.component import Component, DelayBuffer, forward_fill
from keras_rnnbook.online.scores import ConformalRadii, ErrorSums, RunningError

# Scoring many time steps takes no longer than scoring one, so short chunks are gathered first.
_MAX_UNSCORED_CHUNKS = 64
_MAX_UNSCORED_VALUES = 1024


class OutputScores(Component):
    """Scores an output against its targets, beside the forecast that repeats the last value.

    Args:
        shape: That of one hop of the output, for one batch element.
        delay: The hops between a prediction and its target.
        coverage: The share of targets that intervals are to hold, or None for no intervals.
    """

    keys: ClassVar = {"latest": "_latest"}
    fresh_values: ClassVar = {"_latest": np.nan}  # type: ignore[misc]

    def __init__(self, shape: tuple[int, ...], delay: int, coverage: float | None) -> None:
        self.radii = ConformalRadii(shape, delay, coverage) if coverage else None
        self.errors = ErrorSums(shape, delay)
        self._latest = np.zeros((0, *shape))  # the last real target
        # Without a delay, a time step's own target comes too late to be repeated.
        self._latest_known = DelayBuffer(0 if delay else 1, shape)
        self._unscored: tuple[tuple[np.ndarray, np.ndarray], ...] = ()

    def parts(self) -> Mapping[str, Component | None]:
        return {"errors/": self.errors, "intervals/": self.radii, "known/": self._latest_known}

    def __call__(self, predictions: np.ndarray, targets: np.ndarray) -> np.ndarray | None:
        """Take a chunk's predictions and late targets, and return the radii of its intervals.

        Args:
            predictions: `(batch, hops, *shape)`, with NaN where none was made.
            targets: The same, with NaN where none is to be scored.
        """
        self._unscored += ((predictions.astype(float), targets),)
        if self.radii:
            return self.radii(self.score_gathered())
        count = len(self._unscored)
        if count >= _MAX_UNSCORED_CHUNKS or count * targets.size >= _MAX_UNSCORED_VALUES:
            self.score_gathered()
        return None

    def error(self) -> RunningError:
        """Return the RMSEs, each of the shape of one hop."""
        return RunningError(*self._up_to_date().errors.rmse())

    def select(self, elements: np.ndarray) -> None:
        if self._unscored:
            self.score_gathered()
        super().select(elements)

    def arrays(self) -> dict[str, np.ndarray]:
        return Component.arrays(self._up_to_date())

    def restore(self, arrays: Mapping[str, np.ndarray], prefix: str = "") -> None:
        self._unscored = ()
        super().restore(arrays, prefix)

    def _up_to_date(self) -> "OutputScores":
        scores = self.copy()
        if self._unscored:
            scores.score_gathered()
        return scores

    def score_gathered(self) -> np.ndarray:
        """Score the chunks that have been gathered, and return the predictions' errors."""
        predictions, targets = (np.concatenate(x, 1) for x in zip(*self._unscored, strict=True))
        self._unscored = ()
        latest = forward_fill(targets, self._latest)
        self._latest = latest[:, -1].copy()
        return self.errors([predictions, self._latest_known(latest)], targets)
