"""Turns a CTC model's logits into labels, chunk by chunk."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks, _compat
from keras_rnnbook._types import ArrayLike
from keras_rnnbook.ctc import search
from keras_rnnbook.graph import states


class _Position(NamedTuple):
    """Where a decoder stands. A call replaces it in one assignment, or not at all."""

    beams: tuple[search.Beam, ...] = ()
    class_count: int | None = None  # None before the first chunk


class Decoder:
    """Decodes CTC logits chunk by chunk, with the same result however they are cut.

    The blank is 0, as in `keras.losses.CTC`. Each batch element is a stream of its own. The first
    chunk fixes their number and that of the classes, until a full `reset`.

    Each call copies out all the labels so far, so reset a batch element when its utterance ends.

    Args:
        beam_width: How many hypotheses a prefix beam search keeps. By default the search is
            greedy, and takes the likeliest class of each frame. A width of 1 differs from that,
            as it sums over paths.

    Examples:
        >>> logits = np.log([[[0.6, 0.4], [0.6, 0.4]]])
        >>> rb.ctc.Decoder().update(logits)  # The likeliest path is two blanks.
        [[]]
        >>> decoder = rb.ctc.Decoder(beam_width=4)
        >>> decoder.update(logits[:, :1]), decoder.update(logits[:, 1:])  # Three paths give [1].
        ([[]], [[1]])
        >>> np.exp(decoder.scores)
        array([0.64])
    """

    def __init__(self, beam_width: int | None = None) -> None:
        self._beam_width = _checks.optional_integer("beam_width", beam_width)
        self._position = _Position()

    def __repr__(self) -> str:
        return f"Decoder(beam_width={self._beam_width})"

    def update(
        self, logits: ArrayLike | tf.Tensor, mask: ArrayLike | tf.Tensor | None = None
    ) -> list[list[int]]:
        """Advance over a chunk, and return the best labels so far.

        Args:
            logits: Logits or log-probabilities, `(batch, time, classes)`, of any length.
            mask: `(batch, time)`, False at the frames to skip. A mask that a model has attached
                to `logits` holds too. With neither, frames of only NaN are skipped, as `rb.pad`
                makes them. The arrays of `rb.Stream` and `predict` do not show their padding.

        Returns:
            A list of ids for each batch element, from the start of its stream. A greedy search
            only appends to it, but a beam search may revise any part.

        Raises:
            ValueError: On a wrong shape, or an unmasked frame that has a NaN, positive infinity
                or no finite value. The state stays as it was.
        """
        beams, class_count = self._position
        frames = _read_logits(logits)
        if class_count is None:
            beams = (search.START,) * len(frames)
        elif frames.shape[::2] != (len(beams), class_count):
            raise ValueError(
                f"Expected `logits` of shape ({len(beams)}, time, {class_count}), as before. "
                f"Received shape {frames.shape}. Call `reset()` to start afresh."
            )
        valid = _find_valid_frames(frames, mask, _compat.get_mask(logits))
        beams = tuple(
            search.advance(beam, x[kept], self._beam_width)
            for beam, x, kept in zip(beams, frames, valid, strict=True)
        )
        labels = [beam.prefixes[0].to_list() for beam in beams]
        self._position = _Position(beams, frames.shape[2])
        return labels

    @property
    def scores(self) -> np.ndarray:
        """The log-probability of each batch element's best labels, `(batch,)`.

        A greedy search gives that of its one path. A beam search sums over the paths that it has
        kept, so its score is a lower bound, and is exact if no hypothesis has been dropped.
        """
        return np.array([beam.scores[0] for beam in self._position.beams])

    def hypotheses(self, count: int | None = None) -> list[list[tuple[list[int], float]]]:
        """Return the best few hypotheses so far. A greedy search has one.

        Args:
            count: The most to return for a batch element. By default it is the whole beam.

        Returns:
            For each batch element, pairs of labels and their score, best first.
        """
        count = _checks.optional_integer("count", count)
        return [
            [
                (prefix.to_list(), float(beam.scores[i]))
                for i, prefix in enumerate(beam.prefixes[:count])
            ]
            for beam in self._position.beams
        ]

    def reset(self, rows: ArrayLike | None = None) -> None:
        """Start streams afresh.

        Args:
            rows: The batch elements to reset, as numbers or as one flag each. By default all are
                reset, and the next chunk may have another shape.

        Raises:
            ValueError: If `rows` names a batch element that the decoder does not have.
        """
        beams, class_count = self._position
        if rows is None:
            self._position = _Position()
        elif class_count is not None:
            keep = states.unselected_elements(rows, len(beams))
            beams = tuple(beam if keep[i] else search.START for i, beam in enumerate(beams))
            self._position = _Position(beams, class_count)


def _read_logits(logits: ArrayLike | tf.Tensor) -> np.ndarray:
    expected = "Expected `logits` to be numbers of shape (batch, time, classes)."
    try:
        frames = np.asarray(logits)
    except ValueError as error:
        raise ValueError(f"{expected} Received unequal lengths. Use `rb.pad`.") from error
    if frames.ndim != 3 or not frames.shape[2] or not np.can_cast(frames.dtype, np.float64):
        raise ValueError(
            f"{expected} Received shape {frames.shape} and dtype {frames.dtype}. Pass one sequence "
            "as `logits[None]`, and unequal ones as `rb.pad(logits)`."
        )
    return frames if frames.dtype == np.float64 else frames.astype(np.float32, copy=False)


def _find_valid_frames(frames: np.ndarray, *masks: ArrayLike | tf.Tensor | None) -> np.ndarray:
    """Flag the frames `(batch, time)` that are not padding, and check their values."""
    given = [np.asarray(mask) for mask in masks if mask is not None]
    for mask in given:
        if mask.shape != frames.shape[:2] or not np.isin(mask, (0, 1)).all():
            raise ValueError(
                f"Expected `mask` to be one flag for each frame of the logits, {frames.shape[:2]}. "
                f"Received shape {mask.shape} and dtype {mask.dtype}. Behind a stride, pass the "
                "mask of the model's outputs, and not that of its inputs."
            )
    valid = np.all(given, axis=0) if given else ~np.isnan(frames).all(axis=2)
    faults = np.argwhere(valid & ~np.isfinite(frames.max(axis=2)))
    if len(faults):
        row, step = faults[0]
        raise ValueError(
            "Expected each frame of `logits` to have a finite maximum. Received "
            f"{frames[row, step].max()} in row {row}, frame {step}. If that is padding, leave it "
            "out with `mask`."
        )
    return valid
