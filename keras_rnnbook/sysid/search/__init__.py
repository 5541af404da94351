"""The search over model classes, sizes and starting points behind `rb.models.select`.

- `experiment` prepares the records, and `structure` guesses dead times and orders from them.
- `validation` holds a part of the records out, and scores free runs and forecasts on it.
- `candidates` describes the models to try, and proposes them in order.
- `trials` records how each one did, and ranks them.
- `model_search` spends the time budget on those steps, and returns the chosen model.
"""
