"""Reads and cleans tables, for online learning and for system identification alike.

A *record* is a whole table, and a *feed* is one that comes in several calls.

- `frames.py` reads an array or a frame of any library, and returns results in the same form.
- `times.py` parses labels as times, and `time_columns.py` finds them among a frame's columns.
- `steps.py` places rows on time steps, and `calendar.py` continues their times for a forecast.
- `outliers.py` recognises error codes and outliers, and `scaling.py` standardises channels.
  `arrays.py` lets their rules run on tensors too.
- `ridge.py` solves ridge regressions, and `intervals.py` has the type of a result with bounds.
"""
