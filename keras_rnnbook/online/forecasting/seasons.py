"""Finds a feed's seasons, from the time between its rows and from its autocorrelation."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from keras_rnnbook.data import outliers
from keras_rnnbook.data.times import DAY

MOST = 3
_WEEK, _YEAR = 7 * DAY, 365.25 * DAY
_SIGNIFICANT = 4.0  # standard errors
_CYCLES = 2.3  # the fewest from which a period is found
_FEWEST_PULSES = 4.5  # pairs of large values that must meet at a period
_WEAKEST = 0.15  # correlation
_AS_STRONG = 0.8  # of the strongest peak's height
_SAME = 0.02  # Periods closer than this share are one.
_FURTHEST_MOVE = 8  # steps, from a peak to the period
_NEIGHBOURHOOD = 0.05  # of a lag, within which only the highest peak counts


@lru_cache
def of_calendar(step: float, days_a_week: int) -> list[int]:
    """The steps in a day, a week and a year, for rows that are `step` seconds apart."""
    week = days_a_week * DAY / step
    # Whole weeks keep the days of the week in line.
    year = 52 * week if step < _WEEK else _YEAR / step
    periods = [p for p in (DAY / step, week) if abs(p - round(p)) < 0.01 * p]
    return [round(p) for p in (*periods, year) if round(p) > 1]


def first_usable(season: int) -> int:
    """The length of feed at which enough steps have followed the first season to learn from."""
    return season + int(np.clip(season // 2, 6, 1000))


def found_in(readings: np.ndarray, calendar: Sequence[int]) -> list[int]:
    """Up to `MOST` seasons, the shortest first. `readings` is `(time, channels)` with gaps."""
    seasons = [season for season in calendar if first_usable(season) <= len(readings)]
    for period in _periods(readings, seasons):
        # From 9 steps on, a neighbouring lag is the same season, of a length that is not whole.
        new = all(abs(period - known) > max(_SAME * known, known > 8) for known in seasons)
        if new and len(seasons) < MOST:
            seasons.append(period)
    return sorted(seasons)


def _periods(readings: np.ndarray, known: Sequence[int]) -> list[int]:
    """Each is sought in what the seasons before it leave of a channel. The clearest are first."""
    votes: dict[int, float] = {}
    for channel in readings.T:
        channel = outliers.clip_spikes(channel)  # One outlier could hide every correlation.
        taken = [season for season in known if 2 * season <= len(channel)]
        for _ in range(MOST):
            period, strength = _clearest(channel, taken)
            if not period or period in taken:
                break
            votes[period] = votes.get(period, 0) + strength
            taken.append(period)
    return sorted(votes, key=votes.__getitem__, reverse=True)


def _clearest(x: np.ndarray, taken: Sequence[int]) -> tuple[int, float]:
    """The period at which `x` or its changes repeat best, and by how many standard errors."""
    views = []
    for series in np.diff(x), _detrended(x):
        if np.sum(~np.isnan(series)) < 12:
            continue
        size = np.nanstd(series)
        for season in taken:
            series = _without_season(series, season)
        if np.nanstd(series) > 1e-6 * size:
            views.append(series)
    peaks = (_peak(series, taken) for series in views)
    period, score = max(peaks, key=lambda peak: peak[1], default=(0, 0.0))
    return (_refined(period, views, taken), score) if score > _SIGNIFICANT else (0, 0.0)


def _refined(period: int, views: Sequence[np.ndarray], taken: Sequence[int]) -> int:
    """Noise moves a broad peak. This is the period beside it whose mean cycle explains the most."""

    def merit(lag: int) -> float:
        share = np.mean([_explained(x, lag) for x in views])
        # A week of whole days is likelier than one that is a step longer.
        return float(share * (1.1 if any(lag % season == 0 for season in taken) else 1))

    reach = min(round(_NEIGHBOURHOOD * period), _FURTHEST_MOVE)
    return max(range(period - reach, period + reach + 1), key=merit)


def _peak(x: np.ndarray, taken: Sequence[int]) -> tuple[int, float]:
    """The period of the clearest peak in the autocorrelation, and its height in standard errors."""
    correlation, pairs = _autocorrelation(x)
    lags = _peaks_of(correlation, int(len(x) / _CYCLES))
    lags = lags[~np.isin(lags, taken)]
    heights = _heights(correlation, lags, taken)
    scores = np.arctanh(heights.clip(0, 0.999)) * np.sqrt(pairs[lags] / _bartlett(correlation))
    scores *= heights > _WEAKEST
    if not scores.any():
        return 0, 0.0
    # The shortest period that divides the strongest comes first. Longer ones are found after it.
    strongest = scores.argmax()
    parts = np.round(lags[strongest] / lags).clip(1)
    divides = np.round(lags[strongest] / parts) == lags
    clear = (scores > _SIGNIFICANT) & (heights > heights[strongest] / 3)
    # Any short lag nearly divides a long one. It must be about as strong, or keep its phase.
    periods = (
        int(lag)
        for lag, height in zip(lags[divides & clear], heights[divides & clear], strict=True)
        if height > _AS_STRONG * heights[strongest] or _explained(x, lag) > height / 2
    )
    period = next(periods, int(lags[strongest]))
    # A few large values can meet at some lag by chance.
    x = np.nan_to_num(x - np.nanmean(x))
    products = x[period:] * x[:-period]
    broad = products.sum() > _FEWEST_PULSES**0.5 * np.linalg.norm(products)
    return (period, float(scores[strongest])) if broad else (0, 0.0)


def _peaks_of(correlation: np.ndarray, end: int) -> np.ndarray:
    """The lags below `end` that are the highest in their neighbourhood."""
    lags = np.arange(2, end)
    reach = np.ceil(_NEIGHBOURHOOD * lags).astype(int)
    edges = np.c_[lags - reach, lags + reach + 1].ravel()
    return lags[correlation[lags] >= np.maximum.reduceat(correlation, edges)[::2]]


def _heights(correlation: np.ndarray, lags: np.ndarray, taken: Sequence[int]) -> np.ndarray:
    """How much of the correlation at these peaks speaks for a new season."""
    # A slow signal correlates at every lag, so a peak counts from the troughs on both its sides.
    before = [correlation[lag - lag // 2 : lag].min() for lag in lags]
    after = [correlation[lag : lag + lag // 2 + 1].min() for lag in lags]
    heights = correlation[lags] - np.maximum(before, after).clip(0)
    # A chance likeness of two stretches does not come back at twice the lag.
    heights = np.minimum(heights, 2 * correlation[2 * lags])
    for season in taken:  # The multiples of a season that changes correlate too.
        off = abs(lags - season * np.round(lags / season))
        multiples = off <= _SAME * np.minimum(lags, 4 * season)
        heights -= multiples * max(correlation[min(season, len(correlation) - 1)], 0)
    return heights


def _bartlett(correlation: np.ndarray) -> float:
    """Bartlett's factor on the variance of a correlation, from the lags up to the first zero."""
    positive = np.cumprod(correlation[1:] > 0).astype(bool)
    return float(1 + 2 * np.sum(correlation[1:][positive] ** 2) + 2 * min(correlation[1], 0) ** 2)


def _autocorrelation(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """At each lag, over the pairs of readings that it has. Also returns how many those are."""
    given = ~np.isnan(x)
    x = np.where(given, x - np.nanmean(x), 0)
    size = 1 << (2 * len(x)).bit_length()
    values, squares, flags = np.fft.rfft([x, x**2, given], size)
    spectra = [
        values.conj() * values,
        squares.conj() * flags,
        flags.conj() * squares,
        abs(flags) ** 2,
    ]
    products, earlier, later, pairs = np.fft.irfft(spectra, size)[:, : len(x)]
    floor = 1e-3 * earlier[0]
    norms = np.sqrt(np.maximum(earlier, floor) * np.maximum(later, floor))
    return products / norms, pairs.round().clip(0)


def _detrended(x: np.ndarray) -> np.ndarray:
    steps, given = np.arange(len(x)), ~np.isnan(x)
    return x - np.polyval(np.polyfit(steps[given], x[given], 1), steps) if given.sum() > 2 else x


def _explained(x: np.ndarray, season: int) -> float:
    """The share of the variance that the mean cycle explains, beyond what chance does."""
    return float(1 - np.nanvar(_without_season(x, season)) / np.nanvar(x) - season / len(x))


def _without_season(x: np.ndarray, season: int) -> np.ndarray:
    phases, given = np.arange(len(x)) % season, ~np.isnan(x)
    sums = np.bincount(phases, np.where(given, x, 0))
    return x - (sums / np.bincount(phases, given).clip(1))[phases]
