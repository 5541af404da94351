"""Learning on a feed that never ends.

- `learner` and `forecaster` hold the two public classes, and `scores` what they report.
- `learning/` holds the learner's step function, and what runs it on arrays and stores it.
- `forecasting/` holds the forecaster's linear models, its network, and how it reads tables.
- `preprocessing/` guards and standardises readings, for both.
- `component` and `atomic` hold state between calls, so that a call is made whole or not at all.
"""
