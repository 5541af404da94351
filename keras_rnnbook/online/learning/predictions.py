"""Predicts without learning, and gives predictions the form of the model's outputs."""

from collections.abc import Sequence

import numpy as np

from keras_rnnbook._types import Arrays, Nested
from keras_rnnbook.data.intervals import PredictionInterval
from keras_rnnbook.graph import CausalModel, Signal, reading
from keras_rnnbook.online.learning.feed import PreparedInputs
from keras_rnnbook.online.learning.stream_state import StreamState
from keras_rnnbook.online.learning.time_steps import Steps

Predictions = Nested[np.ndarray] | PredictionInterval


def predict_candidates(
    stream: StreamState, steps: Steps, elements: np.ndarray
) -> tuple[Arrays, Arrays, PreparedInputs]:
    """Predict each batch element of `steps` as if it alone went on from one of the stream's.

    Args:
        stream: The state to go on from. It does not change.
        steps: The raw inputs.
        elements: For each candidate, the index of a batch element of the stream.

    Returns:
        The outputs and the flags `past_warm_up`, both as in `StepResult`, and the inputs as the
        model got them.
    """
    compiled = stream.compiled
    model = compiled.model
    prepared = _prepare_candidates(stream, steps, elements)
    batch = prepared.steps.to_batch(model)
    reading.check_hidden_ids(model, batch)
    hidden = {name: np.asarray(x)[elements] for name, x in stream.hidden().items()}
    _, results = compiled.predict(hidden, compiled.model_step.to_chunk(batch))

    outputs = []
    past_warm_up = []
    for signal, y in zip(model.graph.outputs, results, strict=True):
        outputs.append(model.clock.fold(y, signal.timing) if signal.is_sequence else y[:, None])
        if signal.is_sequence and signal.timing.warm_up:
            flags = model.past_warm_up(batch, signal, model.hops_seen(list(hidden.values())))
            past_warm_up.append(model.clock.fold(flags.numpy(), signal.timing))

    for i, preprocessor in compiled.feed.targets.items():
        if preprocessor.standardize:
            y = outputs[compiled.feed.measured[i]]
            mean, deviation = (x.reshape(y.shape[2:]) for x in stream.scaling("targets", i))
            outputs[compiled.feed.measured[i]] = mean + deviation * y
    return outputs, past_warm_up, prepared


def to_model_structure(
    model: CausalModel,
    outputs: Arrays,
    radii: dict[int, np.ndarray] | None,
    past_warm_up: Arrays,
    last_steps: np.ndarray | None,
) -> Predictions:
    """Return outputs that are laid out by hops as the model would, without their warm-up.

    Args:
        model: The model that gave them.
        outputs: As in `StepResult`.
        radii: If intervals are wanted, the radii of each output that has them, by its index.
        past_warm_up: As in `StepResult`.
        last_steps: `(batch, hops)`, True where an output without a time axis is to be read.
    """
    signals = model.graph.outputs
    flags = warm_up_flags(signals, past_warm_up)

    def arrange(i: int, y: np.ndarray) -> np.ndarray:
        if not signals[i].is_sequence:
            return y[last_steps]
        y = model.clock.unfold(y, signals[i].timing)
        if i not in flags:
            return y
        is_shown = model.clock.unfold(flags[i], signals[i].timing)
        y = np.where(is_shown.reshape(is_shown.shape + (1,) * (y.ndim - 2)), y, y.dtype.type(0))
        return y[:, np.count_nonzero(~is_shown.any(axis=0)) :]

    def pack(ys: Arrays) -> Nested[np.ndarray]:
        return model.graph.pack_outputs([arrange(i, y) for i, y in enumerate(ys)])

    if radii is None:
        return pack(outputs)
    lower = [y - radii.get(i, np.nan) for i, y in enumerate(outputs)]
    upper = [y + radii.get(i, np.nan) for i, y in enumerate(outputs)]
    return PredictionInterval(pack(outputs), pack(lower), pack(upper))


def warm_up_flags(signals: Sequence[Signal], past_warm_up: Arrays) -> dict[int, np.ndarray]:
    """Return the flags of `StepResult.past_warm_up` by the index of their output."""
    indices = [i for i, y in enumerate(signals) if y.is_sequence and y.timing.warm_up]
    return dict(zip(indices, past_warm_up, strict=True))


def _prepare_candidates(stream: StreamState, steps: Steps, elements: np.ndarray) -> PreparedInputs:
    compiled = stream.compiled
    floats = [x for x in steps.inputs if x.dtype.kind == "f"]
    if not compiled.feed.inputs and all(np.isfinite(x).all() for x in floats):
        return PreparedInputs(steps, [], np.zeros((0, 0), bool))

    # XLA compiles for each number of candidates, so that is rounded up to a power of two.
    count = len(elements)
    padded = np.minimum(np.arange(2 ** (count - 1).bit_length()), count - 1)

    # What the batch elements share has a single entry, which each candidate gets for itself.
    state = {
        name: np.asarray(stream.tensors[name]).take(elements[padded], axis=0, mode="clip")
        for name in compiled.input_state_names
    }
    prepared = compiled.prepare_inputs(state, steps.map(lambda x: x[padded]), as_candidates=True)
    events = [x[:count] for x in prepared.events]
    inputs = prepared.steps.map(lambda x: x[:count])
    return PreparedInputs(inputs, events, prepared.nonfinite[:count])
