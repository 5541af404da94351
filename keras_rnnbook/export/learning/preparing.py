"""Turns a learner into a step function to export, or says what no file can cover."""

import dataclasses
from functools import partial
from typing import TypeGuard

import keras

from keras_rnnbook import _checks, _compat
from keras_rnnbook._types import Data
from keras_rnnbook.export import limits, signatures
from keras_rnnbook.export.ids import embeddings, id_checking_copier
from keras_rnnbook.export.learning.reference import LearnerReference, LearnerSnapshot
from keras_rnnbook.export.learning.step import CheckedLearnerStep, LearnerFileStep
from keras_rnnbook.export.streaming import read_chunk_length
from keras_rnnbook.export.verifying import StepWithReference
from keras_rnnbook.gradients import BPTT, RTRL
from keras_rnnbook.gradients.pure import PureModel, rule_cells
from keras_rnnbook.online.forecaster import OnlineForecaster
from keras_rnnbook.online.learner import OnlineLearner, read_session
from keras_rnnbook.online.learning.compiled import CompiledLearner
from keras_rnnbook.online.learning.session import Session
from keras_rnnbook.online.learning.step import LearnerStep
from keras_rnnbook.training import UpdateStep

_FILE = "A file that learns"
_OPTIMIZERS = keras.optimizers.SGD, keras.optimizers.RMSprop, keras.optimizers.Adam


def is_learner(source: object, rows: int | None) -> TypeGuard[OnlineLearner]:
    """Return whether what is to be exported is a learner. Only a learner takes `rows`."""
    if isinstance(source, OnlineForecaster):
        raise _refusal("an `OnlineForecaster`", "Export an `OnlineLearner` with a `delay`")
    if rows is not None and not isinstance(source, OnlineLearner):
        raise ValueError(f"Expected `rows` only for a learner. Received: rows={rows}")
    return isinstance(source, OnlineLearner)


def prepare_learner(
    learner: OnlineLearner,
    samples: Data,
    steps: int | None,
    rows: int | None,
    kind: type[CheckedLearnerStep] = LearnerFileStep,
) -> tuple[StepWithReference, dict[str, str]]:
    """Return the step to export from where the learner now stands, and what each layer becomes.

    The learner does not change, and may go on learning meanwhile. `kind` sets the state's form.
    """

    def take_snapshot(session: Session) -> LearnerSnapshot:
        session.check_setup()
        _check_file_covers(session.compiled)
        return LearnerSnapshot(session, _read_batch_size(session, rows))

    snapshot = read_session(learner, take_snapshot)
    compiled = snapshot.session.compiled
    length = steps if steps is None else read_chunk_length(compiled.model.clock.hop, steps)
    step = make_step(compiled, snapshot.batch_size, length)
    file_step = kind(step, snapshot.values_of(step.variables), snapshot.state())
    signatures.check_input_names(file_step)
    reference = LearnerReference(snapshot, file_step, samples)

    outcome = f"plain operations, with {learner.model.gradient.name}"
    layers = {rule.call.name: outcome for rule in compiled.model.rules if rule_cells(rule)}
    return StepWithReference(file_step, reference, reference.cases, reference.check_weights), layers


def make_step(compiled: CompiledLearner, batch_size: int, length: int | None) -> LearnerStep:
    """Return a learner's step in the form that can be converted to ONNX."""
    model = compiled.keras_model
    method = model.gradient
    if isinstance(method, RTRL):  # Blocks of one hop give the same gradient, and need no loop.
        method = dataclasses.replace(method, block=1)
    objective = compiled.objective
    if not all(signal.is_sequence for signal in compiled.model.graph.inputs):
        objective = objective._replace(model=compiled.model.hop_by_hop())
    update = UpdateStep(model, objective, skip_non_finite=True, method=method)
    predictor = None
    if embeddings(model):  # Python checks the ids beforehand, and a file while it predicts.
        predictor = PureModel(model, compiled.model.purpose, substitution=id_checking_copier(model))
    return LearnerStep(update, compiled.feed, compiled.options, batch_size, length, predictor)


def _read_batch_size(session: Session, rows: int | None) -> int:
    batch_size = session.stream.batch_size
    if batch_size and rows not in (None, batch_size):
        raise ValueError(
            f"Expected `rows` to be the learner's, {batch_size}. Received: rows={rows}. Change its "
            "rows by `add_rows`, `remove_rows` or `reset`."
        )
    return batch_size or _checks.optional_integer("rows", rows) or 1


def check_covered(compiled: CompiledLearner, subject: str) -> None:
    """Raise a ValueError, which starts with `subject`, unless the step can leave TensorFlow."""
    refusal = partial(_refusal, subject=subject)
    model = compiled.keras_model
    optimizer = model.optimizer
    if isinstance(model.gradient, BPTT):
        raise refusal("truncated BPTT", 'Compile with `gradient="rtrl"` or `"snap1"`')
    for layer in _compat.sublayers(model):
        if layer.compute_dtype in ("float16", "bfloat16"):
            raise refusal(f"{layer.compute_dtype}, as in {_checks.describe(layer)}", "Use float32")
    if type(optimizer) not in _OPTIMIZERS:
        advice = "Use SGD, RMSprop or Adam, each of which takes `weight_decay`"
        raise refusal(f"the optimiser {type(optimizer).__name__}", advice)
    for option in "gradient_accumulation_steps", "ema_overwrite_frequency":
        if getattr(optimizer, option):
            raise refusal(f"an optimiser with `{option}`", "Use `update_every` for fewer updates")
    for signal in compiled.model.graph.inputs:
        if signal.dtype == "string":
            raise refusal(f"text, as in input '{signal.name}'", "Let the model start from ids")
    for rule in compiled.model.random_rules:
        raise refusal(f"the noise of {rule.call}", "Leave that layer out")


def _check_file_covers(compiled: CompiledLearner) -> None:
    check_covered(compiled, _FILE)
    if compiled.options.coverage:
        raise _refusal("intervals, which `coverage` asks for", "Make the learner without it")
    model = compiled.keras_model
    # They are constants of the graph, in a SavedModel too.
    advice = "Use a smaller model, or export it frozen as a SavedModel"
    limits.check_variables(model.weights + model.optimizer.variables, advice)
    if compiled.model.noises:
        rule, _ = compiled.model.noises[0]
        _checks.warn(
            f"{rule.call} drops values or adds noise in training. A file draws no "
            "random numbers, so it learns without that, as it would at a rate of 0."
        )


def _refusal(what: str, advice: str, subject: str = _FILE) -> ValueError:
    return ValueError(f"{subject} does not cover {what}. {advice}.")
