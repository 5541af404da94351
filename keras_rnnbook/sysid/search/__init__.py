"""The search over model classes, sizes and starting points behind `rb.models.select`.

- `experiment` prepares the records, and `structure` guesses dead times and orders from them.
- `validation` holds a part of the records out, and scores free runs and forecasts on it.
- `candidates` describes a model to try, and `trials` records how it did and ranks it.
- `proposals` decides which candidate comes next.
- `model_search` spends the time budget on those steps, and returns the chosen model.
"""
