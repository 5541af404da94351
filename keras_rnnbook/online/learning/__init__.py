"""The parts of `OnlineLearner`.

The learner's step is one pure function of tensors, which runs in Python and in exported files:

- `step` is that function, and says in order what happens to a chunk.
- `feed` guards and standardises the inputs and the targets.
- `windows` cuts the stream into windows, updates the weights after each, and predicts.
- `state` is what it remembers, and `time_steps` the form in which time steps travel and wait.

The rest runs it on the user's arrays:

- `options` checks the constructor's arguments.
- `session` checks a chunk, has the step run, and returns the predictions.
- `stream_state` keeps the step's state between calls, and cuts a chunk into blocks.
- `compiled` runs the step on one block, under XLA.
- `predictions`, `scoring` and `reporting` make the user's results, errors and warnings of it.
- `storage` and `migration` write a learner's arrays, and read those of every release.
"""
