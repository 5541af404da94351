"""System identification: models of plants, and how they are fitted, chosen and judged.

The modules at this level hold what users see:

- `ar`, `narx` and `state_space` are the three models.
- `plant`, `dynamic` and `fitted` are their base classes. Each extends the one before, adding
  storage, then prediction, then iterative fitting.
- `selection`, `diagnostics`, `linearization` and `marquardt` hold the public functions and results.

The subpackages hold the machinery. Each imports only from those before it: `preparation`,
`least_squares`, `prediction`, `estimation` and `search`. The last also makes models.

Some words have one meaning throughout:

- A *record* holds the inputs `u` or the outputs `y` of one recording, `(time, channels)`.
- A *part* is a span of a recording that has no gaps, as a pair `(u, y)`.
- A *run* is a free run: the model is started from a state and then sees only the inputs.
- An *origin* is the time step at which a run starts.
- *Scaled units* give each channel zero mean and unit standard deviation.
"""
