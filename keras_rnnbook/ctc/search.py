"""Greedy search and prefix beam search over the frames of one sequence. The blank is 0."""

from hashlib import blake2b
from typing import NamedTuple

import numpy as np

_BLOCK_SIZE = 256


class Prefix(NamedTuple):
    """An immutable sequence of labels, which is extended and compared without reading it all.

    Attributes:
        blocks: The older labels. Prefixes share these, and unlike a linked list they can be
            pickled without deep recursion.
        tail: The newest labels, up to one block.
        key: A 128-bit hash of all the labels.
        parent_key: That of all but the last.
    """

    blocks: tuple[tuple[int, ...], ...] = ()
    tail: tuple[int, ...] = ()
    key: bytes = b""
    parent_key: bytes | None = None

    @property
    def last(self) -> int:
        """The last label, or the blank if there is none."""
        return self.tail[-1] if self.tail else 0

    def extended(self, label: int) -> "Prefix":
        """Return the prefix with one more label."""
        key = blake2b(self.key + label.to_bytes(8), digest_size=16).digest()
        if len(self.tail) == _BLOCK_SIZE:
            return Prefix((*self.blocks, self.tail), (label,), key, self.key)
        return Prefix(self.blocks, (*self.tail, label), key, self.key)

    def to_list(self) -> list[int]:
        """Return the labels."""
        labels: list[int] = []
        for block in (*self.blocks, self.tail):
            labels += block
        return labels


class Beam(NamedTuple):
    """The hypotheses of one sequence, best first.

    Attributes:
        prefixes: The labels of each.
        ends_in_blank: The log-probability of its paths whose last frame is a blank.
        ends_in_label: That of its other paths.
    """

    prefixes: tuple[Prefix, ...]
    ends_in_blank: np.ndarray
    ends_in_label: np.ndarray

    @property
    def scores(self) -> np.ndarray:
        """The log-probability of each hypothesis."""
        return np.logaddexp(self.ends_in_blank, self.ends_in_label)


def one_path(prefix: Prefix, score: float, ends_in_blank: bool) -> Beam:
    """Return a beam that holds a single path."""
    ends = np.array([score]), np.array([-np.inf])
    return Beam((prefix,), *(ends if ends_in_blank else ends[::-1]))


START = one_path(Prefix(), 0.0, ends_in_blank=True)


def advance(beam: Beam, logits: np.ndarray, width: int | None) -> Beam:
    """Return the beam after the frames `(time, classes)`. A width of None is greedy search."""
    if not len(logits):
        return beam
    log_probs = np.array(logits, np.float64, order="C")
    log_probs -= log_probs.max(axis=1, keepdims=True)
    log_probs -= np.log(np.exp(log_probs).sum(axis=1, keepdims=True))
    if width is None:
        # Normalising could round two close logits to a tie.
        return _follow_path(beam, logits.argmax(axis=1), log_probs.max(axis=1))
    for frame in log_probs:
        beam = _search_frame(beam, frame, width)
    return beam


def _follow_path(beam: Beam, path: np.ndarray, log_probs: np.ndarray) -> Beam:
    """Extend a beam's only path by these classes, which have these log-probabilities."""
    (prefix,) = beam.prefixes
    previous = np.append(prefix.last if beam.ends_in_label[0] > -np.inf else 0, path[:-1])
    for label in path[(path != 0) & (path != previous)].tolist():
        prefix = prefix.extended(label)
    # A running sum rounds the same however the frames are cut into chunks.
    score = np.append(beam.scores, log_probs).cumsum()[-1]
    return one_path(prefix, score, ends_in_blank=path[-1] == 0)


def _search_frame(beam: Beam, frame: np.ndarray, width: int) -> Beam:
    """Return the `width` likeliest prefixes after one more frame of log-probabilities."""
    prefixes, scores = beam.prefixes, beam.scores
    last = np.array([prefix.last for prefix in prefixes])
    ends_in_blank = scores + frame[0]
    ends_in_label = beam.ends_in_label + frame[last]

    # At most one label is a repeat, so each prefix has its best `width` extensions among these.
    labels = _largest(frame[1:], width + 1) + 1
    # A label can only follow itself across a blank.
    is_repeat = labels == last[:, None]
    extensions = np.where(is_repeat, beam.ends_in_blank[:, None], scores[:, None]) + frame[labels]

    # An extension that is in the beam already adds to that entry, however unlikely its label is.
    positions = {prefix.key: i for i, prefix in enumerate(prefixes)}
    for i, prefix in enumerate(prefixes):
        if prefix.parent_key in positions:
            parent = positions[prefix.parent_key]
            before = (beam.ends_in_blank if last[parent] == last[i] else scores)[parent]
            ends_in_label[i] = np.logaddexp(ends_in_label[i], before + frame[last[i]])
            extensions[parent, labels == last[i]] = -np.inf

    ends_in_blank = np.append(ends_in_blank, np.full(extensions.size, -np.inf))
    ends_in_label = np.append(ends_in_label, extensions)
    scores = np.logaddexp(ends_in_blank, ends_in_label)
    best = _largest(scores, width)
    best = best[scores[best] > -np.inf]

    def candidate(i: int) -> Prefix:
        if i < len(prefixes):
            return prefixes[i]
        parent, column = divmod(i - len(prefixes), len(labels))
        return prefixes[parent].extended(int(labels[column]))

    return Beam(tuple(map(candidate, best.tolist())), ends_in_blank[best], ends_in_label[best])


def _largest(values: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of the largest values in descending order. The first wins a tie."""
    threshold = np.partition(values, -count)[-count] if count < len(values) else -np.inf
    indices = np.flatnonzero(values >= threshold)
    return indices[np.argsort(-values[indices], kind="stable")[:count]]
