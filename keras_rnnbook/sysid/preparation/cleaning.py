"""Replaces the error codes and outliers in a plant's records by NaN."""

import numpy as np

from keras_rnnbook import _checks
from keras_rnnbook.data import outliers
from keras_rnnbook.data.outliers import Codes, ErrorCodes
from keras_rnnbook.data.scaling import varies
from keras_rnnbook.sysid.preparation.records import Columns, Record, Records, read_pairs
from keras_rnnbook.sysid.preparation.signals import Pair


def read_for_identification(
    u: Records | None, y: Records, error_codes: ErrorCodes
) -> tuple[list[Pair], Columns, Columns]:
    """Return the cleaned recordings, and the descriptions of their inputs and their outputs."""
    user_codes = outliers.read_error_codes(error_codes)
    pairs = read_pairs(u, y)
    u_records = [u_record for u_record, _ in pairs]
    y_records = [y_record for _, y_record in pairs]
    inputs, input_columns = _join_without_codes("u", u_records, user_codes, measured=False)
    outputs, output_columns = _join_without_codes("y", y_records, user_codes, measured=True)
    if user_codes is not False:
        input_spikes, output_spikes = outliers.find_unexplained_spikes(inputs, outputs)
        inputs = mark_missing("u", inputs, input_spikes, "outlier(s)")
        outputs = mark_missing("y", outputs, output_spikes, "outlier(s)")
    _check_outputs_are_not_inputs(inputs, outputs)
    boundaries = np.cumsum([len(record.values) for record in u_records])[:-1]
    recordings = zip(np.split(inputs, boundaries), np.split(outputs, boundaries), strict=True)
    return list(recordings), input_columns, output_columns


def clean_for_prediction(
    name: str,
    x: np.ndarray,
    columns: Columns,
    usual_range: tuple[np.ndarray, np.ndarray],
    measured: bool,
) -> np.ndarray:
    """Return a record with NaN for its error codes, and also for its spikes if it is `measured`.

    `usual_range` holds the lows and the highs of the records from which the model was identified.
    Values that remain far outside it cause a warning.
    """
    if isinstance(columns.codes, list):
        x = _remove_codes(x, columns.codes)
    if columns.codes is not False:
        x = mark_missing(name, x, outliers.find_codes(x, measured, usual_range), "error code(s)")
    distances = outliers.record_distances(x, usual_range)
    if measured and columns.codes is not False:
        x = mark_missing(name, x, outliers.find_spikes(x, distances), "outlier(s)")
    is_far = (distances > outliers.FAR_DISTANCE) & ~np.isnan(x)
    for column in np.flatnonzero(is_far.any(axis=0)):
        example = x[is_far[:, column], column][0]
        _checks.warn(
            f"Column {column} of `{name}` has values, such as {example:g}, far outside those "
            "from which the model was identified. Check their units."
        )
    return x


def mark_missing(name: str, x: np.ndarray, flags: np.ndarray, description: str) -> np.ndarray:
    """Return `x` with NaN where `flags` is set, and warn if there is any such reading."""
    if flags.any():
        step, column = np.argwhere(flags)[0]
        _checks.warn(
            f"Took {flags.sum()} {description} in `{name}` for missing readings, first "
            f"{x[step, column]:g} at step {step}, column {column}. If they are real, identify with "
            "`error_codes=False`."
        )
    return np.where(flags, np.nan, x)


def _join_without_codes(
    name: str, records: list[Record], user_codes: Codes, measured: bool
) -> tuple[np.ndarray, Columns]:
    """Return the records end to end without their error codes, and `Columns` that list those."""
    x = np.concatenate([record.values for record in records])
    columns = records[0].columns
    if not isinstance(user_codes, list):
        return x, columns._replace(codes=False)

    # The zeros of an on/off input are real, even if the user has named 0 as a code.
    other_values = np.where(outliers.is_named(x, user_codes), np.nan, x)
    is_switch = ~varies(other_values) & (not measured)
    nonzero_codes = [code for code in user_codes if code != 0]
    codes = [list(nonzero_codes if switch else user_codes) for switch in is_switch]
    x = _remove_codes(x, codes)

    recognised = outliers.find_codes(x, measured)
    # A huge value is a code in any record.
    to_remember = recognised & (abs(x) < outliers.HUGE_VALUE)
    for column, column_codes in enumerate(codes):
        column_codes.extend(np.unique(x[to_remember[:, column], column]).tolist())
    return mark_missing(name, x, recognised, "error code(s)"), columns._replace(codes=codes)


def _remove_codes(x: np.ndarray, codes: list[list[float]]) -> np.ndarray:
    """Return `x` with NaN wherever a column holds one of its codes."""
    cleaned = []
    for column, column_codes in zip(x.T, codes, strict=True):
        cleaned.append(np.where(outliers.is_named(column, column_codes), np.nan, column))
    return np.column_stack(cleaned)


def _check_outputs_are_not_inputs(inputs: np.ndarray, outputs: np.ndarray) -> None:
    for column in np.flatnonzero(varies(outputs)):
        output = outputs[:, column, None]
        is_same = ((inputs == output) | np.isnan(output)).all(axis=0)
        if is_same.any():
            raise ValueError(
                "Expected inputs that differ from the outputs. "
                f"Column {is_same.argmax()} of `u` is column {column} of `y`, which a model would "
                "only copy. Leave it out."
            )
