"""First guesses at a plant's dead times and order, from linear regressions on its records."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from keras_rnnbook.sysid import subspace
from keras_rnnbook.sysid.records import Pair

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
        past = (
            subspace.lagged(y, t, np.arange(1, most + 1)),
            subspace.lagged(u, t, np.arange(depth)),
        )
        tables.append(np.column_stack([*past, np.ones(len(t)), y[t]]))
    table = np.concatenate(tables)
    products = table.T @ table / len(table) + 1e-9 * np.eye(table.shape[1])

    def criterion(lags: int, spans: Sequence[range]) -> float:
        """Schwarz's, for an ARX model with these lags of each input."""
        driving = [most * outputs + k * inputs + i for i, span in enumerate(spans) for k in span]
        own = [*range(lags * outputs), *driving, -outputs - 1]
        cross = products[own, -outputs:]
        explained = cross * np.linalg.solve(products[np.ix_(own, own)], cross)
        noise = np.diag(products)[-outputs:] - explained.sum(axis=0)
        return len(table) * np.log(noise.clip(1e-8)).mean() + len(own) * np.log(len(table))

    spans = [range(depth)] * inputs
    for i in range(inputs):

        def best(options: list[range], i: int = i) -> range:
            return min(options, key=lambda s: criterion(most, [*spans[:i], s, *spans[i + 1 :]]))

        # A narrow window finds where the input acts most. It may begin to act earlier.
        peak = best([range(d, d + 2) for d in range(reach + 1)]).start
        stop = min(peak + most, depth)
        spans[i] = best([range(d, stop) for d in range(max(peak - 2 * most, 0), peak + 1)])
    # Too long a dead time cannot be made up for, while too short a one costs a state.
    dead_times = [max(span.start - 1, 0) for span in spans]
    lags = min(
        range(1, most + 1), key=lambda k: criterion(k, [range(d, d + k + 1) for d in dead_times])
    )

    delayed = [
        (
            np.column_stack(
                [
                    subspace.lagged(u[:, [i]], np.arange(len(u)), np.array([d]))
                    for i, d in enumerate(dead_times)
                ]
            ),
            y,
        )
        for u, y in parts
    ]
    states = subspace.Projection(delayed, max(min(2 * most, typical // 4), 1)).order
    return Structure(dead_times, lags, int(np.clip(states, 1, min(_MOST_STATES, most * outputs))))
