"""Has a native learner's code and TensorFlow learn side by side, before the code is used."""

import numpy as np

from keras_rnnbook._types import Arrays
from keras_rnnbook.export import ExportError, signatures
from keras_rnnbook.export.learning.reference import random_feed, weights_agree
from keras_rnnbook.graph import Chunk
from keras_rnnbook.native.hop_step import HopStep
from keras_rnnbook.online.learning.compiled import CompiledLearner
from keras_rnnbook.online.learning.step import LearnerStep
from keras_rnnbook.online.learning.time_steps import Steps
from keras_rnnbook.ops import flatten
from keras_rnnbook.verification import default_tolerance, run_isolated
from keras_rnnbook.verification.chunks import ArrayState, RunStep
from keras_rnnbook.verification.comparison import compare

_UPDATE_COUNT = 8


def verify_learning(
    compiled: CompiledLearner, step: HopStep, run: RunStep, start: ArrayState, like: Steps
) -> None:
    """Raise an `ExportError` unless the code predicts and learns as TensorFlow does.

    Args:
        compiled: The learner.
        step: Its step function.
        run: Runs the code of that.
        start: The state from which both go.
        like: A block with the dtypes and the shapes that the step takes.
    """
    model = compiled.model
    delay = min(model.clock.hops(compiled.options.delay), compiled.block_hops)
    hops = model.clock.hops(model.latency) + delay + _UPDATE_COUNT * compiled.window_size
    feed = run_isolated(lambda: _random_steps(compiled, step.learner_step, like, hops))

    def run_flat(arrays: Arrays) -> Arrays:
        return list(map(np.asarray, step.run_in_tensorflow(*arrays)))

    def learn(run: RunStep) -> tuple[Arrays, Arrays]:
        state = start
        predictions = []
        for i in range(hops):
            state, outputs = run(state, Chunk([*flatten(feed.between(i, i + 1)), np.array(True)]))
            predictions.append(outputs[: len(model.graph.outputs)])
        return [np.stack(ys) for ys in zip(*predictions, strict=True)], _weights_in(state)

    actual, actual_weights = learn(run)
    expected, expected_weights = learn(signatures.as_run_step(step, run_flat))
    mismatch, error = compare(actual, expected, default_tolerance(compiled.keras_model))
    if mismatch is None and weights_agree(_weights_in(start), actual_weights, expected_weights):
        return
    what = (
        "weights differ"
        if mismatch is None
        else f"predictions differ by {error:.2e} of their scale"
    )
    raise ExportError(
        f"Expected the C code to learn as TensorFlow does. On a made-up feed their {what}. If "
        "learning is unstable at this rate, lower it. Otherwise leave out `native=True`."
    )


def _weights_in(state: ArrayState) -> Arrays:
    return [state[name] for name in sorted(state) if name.startswith("weights/")]


def _random_steps(compiled: CompiledLearner, step: LearnerStep, like: Steps, hops: int) -> Steps:
    """Return some hops of made-up inputs and targets, laid out as those of a real block."""
    model = compiled.model
    feed = random_feed(compiled, step, hops * model.clock.hop)
    count = len(model.graph.inputs)
    valid = np.ones((step.batch_size, hops * model.clock.hop), bool)
    batch = model.make_batch(feed[:count], valid).repeat_over_time()
    targets: Arrays = []
    for term, y in zip(compiled.objective.terms, feed[count:], strict=True):
        is_sequence = model.graph.outputs[term.output].is_sequence
        targets.append(y if is_sequence else np.repeat(y, hops, axis=0))
    steps = Steps(list(batch.inputs), batch.mask, targets)
    return steps.map(lambda x, y: x.reshape(len(y), hops, *y.shape[2:]).astype(y.dtype), like)
