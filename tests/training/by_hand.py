"""Williams and Zipser's algorithm in NumPy, for `support.regressor` under MSE and plain SGD."""

import numpy as np


def train(weights, x, y, period, method, rate=0.1):
    """Returns the final weights and the predictions before each update.

    `method` is "rtrl"; "bptt", which forgets the influence at each update; or "snap1", which keeps
    only each weight's influence on its own unit. NaN marks a masked input or a missing target.
    """
    kernel, feedback, bias, head, offset = (w.astype("float64") for w in weights)
    (batch, steps, width), units = x.shape, len(bias)
    cell, out = np.vstack([kernel, feedback, bias]), np.vstack([head, offset])
    own, ones = np.eye(units)[:, None], np.ones((batch, 1))
    h, influence = np.zeros((batch, units)), np.zeros((batch, units, *cell.shape))
    predictions = np.zeros(y.shape)
    for start in range(0, steps, period):
        influence *= method != "bptt"
        d_cell, d_out, count = 0, 0, 0
        for t in range(start, min(start + period, steps)):
            valid = ~np.isnan(x[:, t]).any(1)
            read = np.hstack([x[:, t], h, ones])
            new = np.tanh(read @ cell)
            moved = np.einsum("ji,bjrc->birc", cell[width:-1], influence)
            moved = (1 - new**2)[:, :, None, None] * (moved + read[:, None, :, None] * own)
            h[valid], influence[valid] = (
                new[valid],
                (moved * own if method == "snap1" else moved)[valid],
            )
            predictions[:, t] = np.hstack([h, ones]) @ out
            due = valid & ~np.isnan(y[:, t]).any(1)
            error = np.where(due[:, None], 2 * (predictions[:, t] - y[:, t]), 0)
            d_cell += np.einsum("bi,birc->rc", error @ out[:-1].T, influence)
            d_out += np.hstack([h, ones]).T @ error
            count += due.sum()
        if count:
            cell, out = cell - rate * d_cell / count, out - rate * d_out / count
    return [cell[:width], cell[width:-1], cell[-1], out[:-1], out[-1]], predictions
