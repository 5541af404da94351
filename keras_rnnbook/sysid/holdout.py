"""Sets parts of the records aside, and scores a network's free run on them."""

import math
from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from keras_rnnbook.sysid.fitting import interpolated
from keras_rnnbook.sysid.network import Network, cut
from keras_rnnbook.sysid.records import Pair

_ROWS_A_PIECE, _MOST_HELD = 1500, 4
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
    def errors(self, network: Network, unseen: bool = False) -> np.ndarray:
        """In units of `spread`, wherever an output that varies was measured.

        If `unseen`, the same starts get other inputs: the recorded ones, backwards and bolder.
        """
        found = []
        for u, y, known in self.stretches:
            steps = len(y) - known
            length = math.ceil(steps / math.ceil(steps / self.horizon))
            begins, (u, past) = np.arange(known, len(y), length), network.scaled(u, y)
            past = past if network.sparse else np.nan_to_num(interpolated(past))
            drive, _ = cut(_BOLDER * u[::-1] if unseen else u, y, begins, length)
            run = network.run(network.history(u, past)(begins), drive).reshape(-1, y.shape[1])
            errors = (network.y.exactly(run[:steps], back=True) - y[known:]) / self.spread
            found.append(errors[~np.isnan(y[known:]) & np.isfinite(self.spread)])
        return np.concatenate(found)


@np.errstate(all="ignore")
def rms(errors: np.ndarray) -> float:
    value = math.sqrt(np.sum(errors**2) / max(len(errors), 1))
    return math.inf if math.isnan(value) else value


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
