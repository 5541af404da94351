"""Finds a feed's seasons, from the time between its rows and from its autocorrelation."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from keras_rnnbook.data import outliers
from keras_rnnbook.data.times import DAY

_MAX_SEASONS = 3
_WEEK = 7 * DAY
_YEAR = 365.25 * DAY
_WHOLE_TOLERANCE = 0.01  # the share by which a day or a week may miss a whole number of steps
_LEARNING_STEPS_RANGE = 6, 1000  # Half a cycle must follow the first, within these bounds.

# What a peak of the autocorrelation needs in order to count.
_MIN_READINGS = 12
_MIN_CYCLES = 2.3
_MIN_HEIGHT = 0.15  # correlation
_MIN_SCORE = 4.0  # standard errors
_MIN_PULSE_PAIRS = 4.5  # pairs of large values that must meet at the period

# How the period is chosen among the peaks.
_NEIGHBOURHOOD = 0.05  # the share of a lag within which only the highest peak counts
_AS_HIGH = 0.8  # of the strongest peak's height
_MAX_REFINEMENT = 8  # time steps, from a peak to the period
_MULTIPLE_BONUS = 1.1  # A week of whole days is likelier than one that is a step longer.

# When two periods are the same season.
_SAME_SHARE = 0.02
_MAX_EXACT_SEASON = 8  # Beyond this, a neighbouring lag shows a length that is not whole.

_NO_PERIOD = 0, 0.0


@lru_cache
def calendar_seasons(step: float, days_per_week: int) -> list[int]:
    """Return the time steps in a day, a week and a year, for rows `step` seconds apart."""
    day = DAY / step
    week = days_per_week * DAY / step
    # Whole weeks keep the days of the week in line.
    year = 52 * week if step < _WEEK else _YEAR / step
    periods = [x for x in (day, week) if abs(x - round(x)) < _WHOLE_TOLERANCE * x]
    periods.append(year)
    return [round(period) for period in periods if round(period) > 1]


def min_feed_length(season: int) -> int:
    """Return the length at which enough time steps have followed the first cycle to learn from."""
    return season + int(np.clip(season // 2, *_LEARNING_STEPS_RANGE))


def select_usable(seasons: Sequence[int], feed_length: int) -> list[int]:
    """Return the seasons for which a feed is long enough."""
    return [season for season in seasons if min_feed_length(season) <= feed_length]


def find_seasons(readings: np.ndarray, from_calendar: Sequence[int]) -> list[int]:
    """Return up to three seasons, with the shortest first.

    Args:
        readings: `(time, channels)`, with NaN in the gaps.
        from_calendar: The seasons that the times suggest, which take precedence.
    """
    seasons = select_usable(from_calendar, len(readings))
    for period in _rank_periods(readings, seasons):
        is_new = not any(_is_same_season(period, season) for season in seasons)
        if is_new and len(seasons) < _MAX_SEASONS:
            seasons.append(period)
    return sorted(seasons)


def _is_same_season(period: int, season: int) -> bool:
    min_tolerance = 1 if season > _MAX_EXACT_SEASON else 0
    return abs(period - season) <= max(_SAME_SHARE * season, min_tolerance)


def _rank_periods(readings: np.ndarray, known_seasons: Sequence[int]) -> list[int]:
    """Return the periods of all channels, with the clearest first.

    Each is sought in what the seasons before it leave unexplained of its channel.
    """
    total_scores: dict[int, float] = {}
    for channel in readings.T:
        x = outliers.clip_spikes(channel)  # One outlier could hide every correlation.
        removed = [season for season in known_seasons if 2 * season <= len(x)]
        for _ in range(_MAX_SEASONS):
            period, score = _find_period(x, removed)
            if not period or period in removed:
                break
            total_scores[period] = total_scores.get(period, 0) + score
            removed.append(period)
    return sorted(total_scores, key=total_scores.__getitem__, reverse=True)


def _find_period(x: np.ndarray, removed: Sequence[int]) -> tuple[int, float]:
    """Return the period at which `x` or its changes repeat best, and its score, or else zeros."""
    residuals = []
    for series in np.diff(x), _detrend(x):
        if np.sum(~np.isnan(series)) < _MIN_READINGS:
            continue
        deviation = np.nanstd(series)
        for season in removed:
            series = _remove_season(series, season)
        if np.nanstd(series) > 1e-6 * deviation:  # More is left than rounding.
            residuals.append(series)
    peaks = [_clearest_peak(series, removed) for series in residuals]
    period, score = max(peaks, key=lambda peak: peak[1], default=_NO_PERIOD)
    if score > _MIN_SCORE:
        return _refine_period(period, residuals, removed), score
    return _NO_PERIOD


def _refine_period(period: int, residuals: Sequence[np.ndarray], removed: Sequence[int]) -> int:
    """Return the nearby period whose mean cycle explains the most, as noise moves a broad peak."""

    def merit(lag: int) -> float:
        share = float(np.mean([_explained_share(x, lag) for x in residuals]))
        is_multiple = any(lag % season == 0 for season in removed)
        return share * _MULTIPLE_BONUS if is_multiple else share

    reach = min(round(_NEIGHBOURHOOD * period), _MAX_REFINEMENT)
    return max(range(period - reach, period + reach + 1), key=merit)


def _clearest_peak(x: np.ndarray, removed: Sequence[int]) -> tuple[int, float]:
    """Return the period of the autocorrelation's clearest peak, and its score, or else zeros.

    A score is a peak's height in standard errors.
    """
    correlation, pair_counts = _autocorrelation(x)
    lags = _local_maxima(correlation, int(len(x) / _MIN_CYCLES))
    lags = lags[~np.isin(lags, removed)]
    heights = _peak_heights(correlation, lags, removed)
    independent_pairs = pair_counts[lags] / _bartlett_factor(correlation)
    scores = np.arctanh(heights.clip(0, 0.999)) * np.sqrt(independent_pairs)
    scores *= heights > _MIN_HEIGHT
    if not scores.any():
        return _NO_PERIOD
    period = _fundamental_period(x, lags, heights, scores)
    if not _is_broadly_supported(x, period):
        return _NO_PERIOD
    return period, float(scores.max())


def _fundamental_period(
    x: np.ndarray, lags: np.ndarray, heights: np.ndarray, scores: np.ndarray
) -> int:
    """Return the shortest clear peak that divides the strongest. Longer ones are found after it."""
    strongest = scores.argmax()
    divisors = np.round(lags[strongest] / lags).clip(1)
    divides = np.round(lags[strongest] / divisors) == lags
    is_clear = (scores > _MIN_SCORE) & (heights > heights[strongest] / 3)
    for peak in np.flatnonzero(divides & is_clear):
        # Any short lag nearly divides a long one. It must be about as high, or keep its phase.
        is_as_high = heights[peak] > _AS_HIGH * heights[strongest]
        if is_as_high or _explained_share(x, lags[peak]) > heights[peak] / 2:
            return int(lags[peak])
    return int(lags[strongest])


def _is_broadly_supported(x: np.ndarray, period: int) -> bool:
    """Return whether a correlation rests on more than a few large values that meet by chance."""
    centred = np.nan_to_num(x - np.nanmean(x))
    products = centred[period:] * centred[:-period]
    return bool(products.sum() > _MIN_PULSE_PAIRS**0.5 * np.linalg.norm(products))


def _local_maxima(correlation: np.ndarray, end: int) -> np.ndarray:
    """Return the lags below `end` whose correlation is the highest in their neighbourhood."""
    lags = np.arange(2, end)
    reach = np.ceil(_NEIGHBOURHOOD * lags).astype(int)
    edges = np.c_[lags - reach, lags + reach + 1].ravel()
    highest_nearby = np.maximum.reduceat(correlation, edges)[::2]
    return lags[correlation[lags] >= highest_nearby]


def _peak_heights(correlation: np.ndarray, lags: np.ndarray, removed: Sequence[int]) -> np.ndarray:
    """Return how much of the correlation at these peaks speaks for a new season."""
    # A slow signal correlates at every lag, so a peak counts from the troughs on both its sides.
    trough_before = [correlation[lag - lag // 2 : lag].min() for lag in lags]
    trough_after = [correlation[lag : lag + lag // 2 + 1].min() for lag in lags]
    heights = correlation[lags] - np.maximum(trough_before, trough_after).clip(0)
    # A chance likeness of two segments does not come back at twice the lag.
    heights = np.minimum(heights, 2 * correlation[2 * lags])
    # A season whose shape changes is not wholly removed, and still correlates at its multiples.
    for season in removed:
        from_multiple = abs(lags - season * np.round(lags / season))
        is_multiple = from_multiple <= _SAME_SHARE * np.minimum(lags, 4 * season)
        remainder = max(correlation[min(season, len(correlation) - 1)], 0)
        heights -= is_multiple * remainder
    return heights


def _bartlett_factor(correlation: np.ndarray) -> float:
    """Return Bartlett's factor on a correlation's variance, from the lags up to the first zero."""
    is_before_zero = np.logical_and.accumulate(correlation[1:] > 0)
    squares = np.sum(correlation[1:][is_before_zero] ** 2)
    return float(1 + 2 * squares + 2 * min(correlation[1], 0) ** 2)


def _autocorrelation(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the correlation at each lag, and the number of pairs of readings behind it."""
    is_measured = ~np.isnan(x)
    centred = np.where(is_measured, x - np.nanmean(x), 0)
    size = 1 << (2 * len(x)).bit_length()
    values, squares, flags = np.fft.rfft([centred, centred**2, is_measured], size)
    spectra = [
        values.conj() * values,
        squares.conj() * flags,
        flags.conj() * squares,
        abs(flags) ** 2,
    ]
    products, earlier_squares, later_squares, pair_counts = np.fft.irfft(spectra, size)[:, : len(x)]
    floor = 1e-3 * earlier_squares[0]
    norms = np.sqrt(np.maximum(earlier_squares, floor) * np.maximum(later_squares, floor))
    return products / norms, pair_counts.round().clip(0)


def _detrend(x: np.ndarray) -> np.ndarray:
    is_measured = ~np.isnan(x)
    if is_measured.sum() <= 2:
        return x
    steps = np.arange(len(x))
    line = np.polyfit(steps[is_measured], x[is_measured], 1)
    return x - np.polyval(line, steps)


def _explained_share(x: np.ndarray, season: int) -> float:
    """Return the share of the variance that the mean cycle explains, beyond what chance does."""
    return float(1 - np.nanvar(_remove_season(x, season)) / np.nanvar(x) - season / len(x))


def _remove_season(x: np.ndarray, season: int) -> np.ndarray:
    phases = np.arange(len(x)) % season
    is_measured = ~np.isnan(x)
    sums = np.bincount(phases, np.where(is_measured, x, 0))
    mean_cycle = sums / np.bincount(phases, is_measured).clip(1)
    return x - mean_cycle[phases]
