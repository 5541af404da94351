"""First guesses at a plant's dead times and order, from linear regressions on its records."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from keras_rnnbook.sysid.estimation import subspace
from keras_rnnbook.sysid.preparation.records import Pair

_LONGEST_DEAD_TIME, _MOST_LAGS, _MOST_STATES = 200, 12, 12
_SAMPLES, _COLUMNS = 8192, 1500  # of a regression


class Structure(NamedTuple):
    dead_times: list[int]  # for each input
    lags: int
    states: int

    def within(self, rows: int) -> "Structure":
        """Cut to what can be started from so many rows of history."""
        lags, states = (min(order, rows // 3) for order in (self.lags, self.states))
        room = rows - max(lags, states + 1)
        return Structure([min(d, room) for d in self.dead_times], lags, states)


def estimate(parts: Sequence[Pair]) -> Structure:
    """From scaled records, whose outputs may have gaps."""
    (inputs, outputs), rows = (x.shape[1] for x in parts[0]), sum(len(y) for _, y in parts)
    typical, longest = rows // len(parts), max(len(y) for _, y in parts)
    share = np.mean(np.concatenate([~np.isnan(y) for _, y in parts]))
    parts = subspace.filled(parts, respond=share < 0.9)
    most = max(min(_MOST_LAGS, typical // 8, rows // (10 * (inputs + outputs))), 1)
    reach = min(_LONGEST_DEAD_TIME, longest // 5, min(rows // 3, _COLUMNS) // inputs)

    # One table of products serves every regression: past outputs, then inputs, 1 and the targets.
    tables, depth = [], reach + most + 1
    for u, y in parts:
        t = np.arange(min(depth, len(y) // 2), len(y), rows // _SAMPLES + 1)
        lagged = (
            subspace.lagged(y, t, np.arange(1, most + 1)),
            subspace.lagged(u, t, np.arange(depth)),
        )
        tables.append(np.column_stack([*lagged, np.ones(len(t)), y[t]]))
    table = np.concatenate(tables)
    products = table.T @ table / len(table) + 1e-9 * np.eye(table.shape[1])

    targets, past = list(range(-outputs, 0)), [-outputs - 1, *range(most * outputs)]

    def driving(i: int, span: range) -> list[int]:
        return [most * outputs + lag * inputs + i for lag in span]

    def criterion(products: np.ndarray, regressors: list[int]) -> float:
        """Schwarz's."""
        noise = np.diag(_given(products, regressors, targets)).clip(1e-8)
        return len(table) * np.log(noise).mean() + len(regressors) * np.log(len(table))

    spans = [range(depth)] * inputs
    for i in range(inputs):
        others = [k for j, span in enumerate(spans) if j != i for k in driving(j, span)]
        own = _given(products, past + others, driving(i, spans[i]) + targets)
        # A narrow window finds where the input acts most. It may begin to act earlier.
        peak = int(np.argmin([criterion(own, [d, d + 1]) for d in range(reach + 1)]))
        options = [range(d, peak + most) for d in range(max(peak - 2 * most, 0), peak + 1)]
        spans[i] = options[np.argmin([criterion(own, list(span)) for span in options])]
    # Too long a dead time cannot be made up for, while too short a one costs a state.
    dead_times = [max(span.start - 1, 0) for span in spans]

    def arx(lags: int) -> list[int]:
        driven = (driving(i, range(d, d + lags + 1)) for i, d in enumerate(dead_times))
        return [*past[: lags * outputs + 1], *chain(*driven)]

    lags = min(range(1, most + 1), key=lambda k: criterion(products, arx(k)))
    delayed = [(_delayed(u, dead_times), y) for u, y in parts]
    states = subspace.Projection(delayed, max(min(2 * most, typical // 4), 1)).order
    return Structure(dead_times, lags, int(np.clip(states, 1, min(_MOST_STATES, most * outputs))))


def _given(products: np.ndarray, regressors: list[int], columns: list[int]) -> np.ndarray:
    """The products of what a regression leaves of the columns."""
    cross = products[np.ix_(regressors, columns)]
    explained = cross.T @ np.linalg.solve(products[np.ix_(regressors, regressors)], cross)
    return products[np.ix_(columns, columns)] - explained


def _delayed(u: np.ndarray, dead_times: list[int]) -> np.ndarray:
    return np.take_along_axis(u, (np.arange(len(u))[:, None] - dead_times).clip(0), axis=0)
