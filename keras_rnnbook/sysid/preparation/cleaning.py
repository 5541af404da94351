"""Makes gaps of the error codes and spikes in a plant's records."""

import numpy as np

from keras_rnnbook import _checks
from keras_rnnbook.data import outliers
from keras_rnnbook.data.outliers import Codes, ErrorCodes
from keras_rnnbook.data.scaling import varies
from keras_rnnbook.sysid.preparation.records import Columns, Pair, Record, Records, read_pairs


def for_identification(
    u: Records | None, y: Records, error_codes: ErrorCodes
) -> tuple[list[Pair], tuple[Columns, Columns]]:
    """The cleaned records, and what a model remembers of their columns."""
    named, pairs = outliers.checked_codes(error_codes), read_pairs(u, y)
    inputs, input_columns = _joined("u", [a for a, _ in pairs], named, measured=False)
    outputs, output_columns = _joined("y", [b for _, b in pairs], named, measured=True)
    if named is not False:
        input_spikes, output_spikes = outliers.spikes_in(inputs, outputs)
        inputs = as_missing("u", inputs, input_spikes, "outlier(s)")
        outputs = as_missing("y", outputs, output_spikes, "outlier(s)")
    _check_not_copied(inputs, outputs)
    ends = np.cumsum([len(record.values) for record, _ in pairs])[:-1]
    parts = list(zip(np.split(inputs, ends), np.split(outputs, ends), strict=True))
    return parts, (input_columns, output_columns)


def for_prediction(
    name: str, x: np.ndarray, columns: Columns, usual: tuple[np.ndarray, np.ndarray], measured: bool
) -> np.ndarray:
    """`usual` holds the lows and highs of the records from which the model was identified."""
    if isinstance(columns.codes, list):
        x = _without_named(x, columns.codes)
    if columns.codes is not False:
        x = as_missing(name, x, outliers.codes_in(x, measured, usual), "error code(s)")
    distances = outliers.distances_in(x, usual)
    if measured and columns.codes is not False:
        x = as_missing(name, x, outliers.spikes(x, distances), "outlier(s)")
    far = (distances > outliers.FAR) & ~np.isnan(x)
    for column in np.flatnonzero(far.any(axis=0)):
        example = x[far[:, column], column][0]
        _checks.warn(
            f"Column {column} of `{name}` has values, such as {example:g}, far outside those "
            "from which the model was identified. Check their units."
        )
    return x


def _joined(
    name: str, records: list[Record], named: Codes, measured: bool
) -> tuple[np.ndarray, Columns]:
    """The records end to end without their error codes, which their `Columns` then hold."""
    x, columns = np.concatenate([record.values for record in records]), records[0].columns
    if not isinstance(named, list):
        return x, columns._replace(codes=False)
    # The zeros of an input that is a flag are real, even if 0 is named.
    flags = ~varies(np.where(outliers.is_named(x, named), np.nan, x)) & (not measured)
    codes = [[code for code in named if code or not flag] for flag in flags]
    x = _without_named(x, codes)
    found = outliers.codes_in(x, measured)
    for own, column, where in zip(codes, x.T, found.T, strict=True):
        own += np.unique(column[where & (abs(column) < outliers.HUGE)]).tolist()
    return as_missing(name, x, found, "error code(s)"), columns._replace(codes=codes)


def _without_named(x: np.ndarray, codes: list[list[float]]) -> np.ndarray:
    columns = zip(x.T, codes, strict=True)
    return np.column_stack([np.where(outliers.is_named(c, own), np.nan, c) for c, own in columns])


def as_missing(name: str, x: np.ndarray, flags: np.ndarray, what: str) -> np.ndarray:
    if flags.any():
        step, column = np.argwhere(flags)[0]
        _checks.warn(
            f"Took {flags.sum()} {what} in `{name}` for missing readings, first "
            f"{x[step, column]:g} at step {step}, column {column}. If they are real, identify with "
            "`error_codes=False`."
        )
    return np.where(flags, np.nan, x)


def _check_not_copied(inputs: np.ndarray, outputs: np.ndarray) -> None:
    for j in np.flatnonzero(varies(outputs)):
        same = ((inputs == outputs[:, j, None]) | np.isnan(outputs[:, j, None])).all(axis=0)
        if same.any():
            raise ValueError(
                f"Expected inputs that differ from the outputs. Column {same.argmax()} of `u` is "
                f"column {j} of `y`, which a model would only copy. Leave it out."
            )
