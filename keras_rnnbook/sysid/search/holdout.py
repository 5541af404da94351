"""Sets parts of the records aside, and scores a network's free run on them."""

import math
from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from keras_rnnbook.sysid.estimation.fitting import interpolated
from keras_rnnbook.sysid.prediction.network import Network, cut
from keras_rnnbook.sysid.preparation.records import Pair

_ROWS_A_PIECE, _MOST_HELD = 1500, 4
_UNSEEN_RUNS = 32
_BOLDER = 1.2  # how much further from their mean the unseen inputs go


class Stretch(NamedTuple):
    u: np.ndarray
    y: np.ndarray
    known: int  # the first rows, which start a run and are not scored

    @classmethod
    def of(cls, u: np.ndarray, y: np.ndarray, history: int) -> "Stretch":
        return cls(u, y, min(history, len(y) // 2))


class Course(NamedTuple):
    """Stretches in the user's units, on which all networks run alike."""

    stretches: list[Stretch]
    horizon: int  # the longest run
    spread: np.ndarray  # of each output; infinite if it is constant

    @np.errstate(all="ignore")
    def outputs(self, network: Network) -> list[np.ndarray]:
        """For each stretch: the known rows, and then the free run."""
        found = []
        for u, y, known in self.stretches:
            steps = len(y) - known
            length = math.ceil(steps / math.ceil(steps / self.horizon))
            begins, (u, past) = np.arange(known, len(y), length), network.scaled(u, y)
            past = past if network.has_filter else np.nan_to_num(interpolated(past))
            run = network.run(network.history(u, past)(begins), cut(u, y, begins, length)[0])
            run = network.y.exactly(run.reshape(-1, y.shape[1])[:steps], back=True)
            found.append(np.r_[y[:known], run])
        return found

    @np.errstate(all="ignore")
    def error(self, outputs: Sequence[np.ndarray], truths: Sequence[np.ndarray] = ()) -> float:
        """The RMS error in units of `spread`, against the measured outputs or others."""
        found = []
        for i, (run, (_, y, known)) in enumerate(zip(outputs, self.stretches, strict=True)):
            y = (truths[i] if truths else y)[known:]
            found.append(((run[known:] - y) / self.spread)[~np.isnan(y) & np.isfinite(self.spread)])
        errors = np.concatenate(found)
        value = math.sqrt(np.sum(errors**2) / max(len(errors), 1))
        return math.inf if math.isnan(value) else value

    def unseen(self) -> "Course":
        """Runs from measured starts, on the recorded inputs shifted, or backwards and bolder."""
        mean, found = np.concatenate([u for u, *_ in self.stretches]).mean(axis=0), []
        for u, y, known in self.stretches:
            for other in mean + _BOLDER * (u[::-1] - mean), np.roll(u, len(u) // 3, axis=0):
                for start in range(0, len(y) - known, self.horizon):
                    begin, rows = start + known, slice(start, start + known + self.horizon)
                    drive = np.r_[u[start:begin], other[begin : rows.stop]]
                    found.append(Stretch(drive, y[rows], known))
        return self._replace(stretches=found[:: len(found) // _UNSEEN_RUNS + 1])


def split(parts: Sequence[Pair], history: int) -> tuple[list[Pair], list[Stretch]]:
    """Cuts unbroken parts into 4 to 16 pieces, or leaves short ones whole, and holds every fourth.

    Returns what is left for training, and the held pieces with up to `history` rows before them.
    """
    rows = sum(len(y) for _, y in parts)
    size = rows / (4 * np.clip(rows // _ROWS_A_PIECE, 1, _MOST_HELD))
    training, held, count = [], [], 0
    for u, y in parts:
        edges = np.linspace(0, len(y), max(round(len(y) / size), 1) + 1).astype(int)
        for holds, group in groupby(enumerate(pairwise(edges), count), lambda x: x[0] % 4 == 2):
            spans = [span for _, span in group]
            start, stop, count = spans[0][0], spans[-1][1], count + len(spans)
            if holds:
                start = max(start - history, 0)
                held.append(Stretch.of(u[start:stop], y[start:stop], history))
            else:
                training.append((u[start:stop], y[start:stop]))
    return training, held
