"""What a learning file takes and gives, what it refuses, and how it is held to the learner."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeGuard

import keras
import tensorflow as tf

from keras_rnnbook import _checks, _compat
from keras_rnnbook._types import Data, Tensors
from keras_rnnbook.export import limits
from keras_rnnbook.export.learning.state import Layout
from keras_rnnbook.export.learning.step import LearningStep
from keras_rnnbook.export.learning.trial import Trial
from keras_rnnbook.export.signatures import state_input_names
from keras_rnnbook.export.streaming import assert_length, assert_whole_hops, read_chunk_length
from keras_rnnbook.export.verifying import StepWithReference
from keras_rnnbook.gradients import BPTT
from keras_rnnbook.gradients.pure import PureModel, rule_cells
from keras_rnnbook.graph import Chunk, Input, NamedState, Signal, StepFunction
from keras_rnnbook.graph.step import timing_of
from keras_rnnbook.online.feed import Feed
from keras_rnnbook.online.forecaster import OnlineForecaster
from keras_rnnbook.online.learner import OnlineLearner, opened, rows_of, twin_of
from keras_rnnbook.ops import accumulation_dtype
from keras_rnnbook.ops.assertions import with_assertion
from keras_rnnbook.training import Objective, ignored_classes, target_format

_OPTIMIZERS = keras.optimizers.SGD, keras.optimizers.RMSprop, keras.optimizers.Adam
_LONGEST_HOP = 32  # whose readings are written out one by one


def is_learner(x: object, rows: int | None) -> TypeGuard[OnlineLearner]:
    if isinstance(x, OnlineForecaster):
        raise _refusal("an `OnlineForecaster`", "Export an `OnlineLearner` with a `delay`")
    if rows is not None and not isinstance(x, OnlineLearner):
        raise ValueError(f"Expected `rows` only for a learner. Received: rows={rows}")
    return isinstance(x, OnlineLearner)


@contextmanager
def learning(
    learner: OnlineLearner, samples: Data, steps: int | None, rows: int | None
) -> Iterator[tuple[StepWithReference, dict[str, str]]]:
    """With what became of each recurrent layer. The learner waits, and is afterwards as it was."""
    with opened(learner) as (windows, feed):
        _check_covered(learner.model, windows.pure, feed)
        # They are constants of the graph, in a SavedModel too.
        variables = learner.model.weights + learner.model.optimizer.variables
        limits.check_variables(
            variables, "Use a smaller model, or export it frozen as a SavedModel"
        )
        if (own := rows_of(learner)) and rows not in (None, own):
            raise ValueError(
                f"Expected `rows` to be the learner's, {own}. Received: rows={rows}. Change its "
                "rows by `add_rows`, `remove_rows` or `reset`."
            )
        rows = own or _checks.optional_integer("rows", rows) or 1
        steps = steps if steps is None else read_chunk_length(windows.pure.clock.hop, steps)
        outcome = f"plain operations, with {learner.model.gradient.name}"
        layers = {rule.call.name: outcome for rule in windows.pure.rules if rule_cells(rule)}
        yield _endpoint(learner, samples, steps, rows), layers


def _endpoint(
    learner: OnlineLearner, samples: Data, steps: int | None, rows: int
) -> StepWithReference:
    twin = twin_of(learner, rows)
    layout, step = Layout(twin, rows), LearningStep(twin, rows)
    graph, hop, first = step.pure.graph, step.pure.clock.hop, layout.first()
    inputs = dict(zip(graph.input_names, (x.spec(rows, steps) for x in graph.inputs), strict=True))
    targets = _targets(step.objective, steps, rows)
    signals = [*graph.inputs, *(graph.outputs[term.output] for term in step.objective.terms)]
    state = dict(zip(state_input_names(layout.specs), layout.specs.values(), strict=True))
    if taken := [name for name in inputs if name in targets | state]:
        raise ValueError(
            f"Expected no input to be named like a target or a piece of state. Received: {taken}"
        )

    class LearnerStep(StepFunction):
        summarizes_each_chunk = True
        propagates_nan = False

        def __call__(
            self, weights: Sequence[tf.Tensor], state: NamedState, chunk: Chunk
        ) -> tuple[NamedState, Tensors]:
            given = list(chunk.inputs) if steps else _in_step(list(chunk.inputs), signals, hop)
            pieces = dict(state)
            fresh = 1 - pieces[layout.started][:1]
            for name, x in first.items():
                pieces[name] += tf.cast(fresh, x.dtype) * x
            wanted = _with_known_classes(step.objective, given[len(inputs) :])
            outputs, held = step(given[: len(inputs)], wanted, layout.read(pieces))
            return {name: tf.identity(x) for name, x in layout.written(held).items()}, outputs

    exported = LearnerStep()
    exported.inputs = {
        name: Input(spec, timing_of(signal))
        for (name, spec), signal in zip((inputs | targets).items(), signals, strict=True)
    }
    names = [_checks.unique_name(name, inputs | targets | state) for name in graph.output_names]
    exported.outputs = dict(zip(names, map(timing_of, graph.outputs), strict=True))
    exported.state, exported.hop, exported.latency = layout.specs, hop, step.pure.latency
    trial = Trial(learner, layout, signals, exported, samples)
    return StepWithReference(exported, trial.reference, trial.cases, trial.check_weights)


def _in_step(given: Tensors, signals: list[Signal], hop: int) -> Tensors:
    """The file fails unless all sequences span the same whole hops."""
    given, (first, *others) = given.copy(), [i for i, x in enumerate(signals) if x.is_sequence]
    for i in others:
        same = tf.shape(given[i])[1] * signals[i].timing.hop == tf.shape(given[first])[1]
        given[first] = assert_length(
            same, given[first], "inputs and targets must span the same steps"
        )
    given[first] = assert_whole_hops(given[first], hop)
    return given


def _with_known_classes(objective: Objective, targets: Tensors) -> Tensors:
    """The file fails on a class that the output lacks, as `learn` does."""
    targets = targets.copy()
    for i, (term, y) in enumerate(zip(objective.terms, targets, strict=True)):
        output = objective.model.graph.outputs[term.output]
        if target_format(term.loss, output).is_class_id:
            count = output.shape[-1]
            wrong = (y < 0) | (y >= count)
            for ignored in ignored_classes(term.loss, output):
                wrong &= y != ignored
            rule = f"classes must be at least 0 and below {count}"
            targets[i] = with_assertion(~tf.reduce_any(wrong), y, rule, portable=True)
    return targets


def _targets(objective: Objective, steps: int | None, rows: int) -> dict[str, tf.TensorSpec]:
    graph, specs = objective.model.graph, {}
    for term in objective.terms:
        y, name = graph.outputs[term.output], graph.output_names[term.output]
        shape = y.spec(rows, steps and steps // y.timing.hop).shape
        spec = tf.TensorSpec(
            shape[:-1] if target_format(term.loss, y).drops_last_axis else shape,
            accumulation_dtype(y.dtype),
        )
        specs["target" if len(graph.outputs) == 1 else f"target_{name}"] = spec
    return specs


def _check_covered(model: keras.Model, pure: PureModel, feed: Feed) -> None:
    optimizer = model.optimizer
    if isinstance(model.gradient, BPTT):
        raise _refusal("truncated BPTT", 'Compile with `gradient="rtrl"` or `"snap1"`')
    for layer in _compat.sublayers(model):
        if layer.compute_dtype in ("float16", "bfloat16"):
            raise _refusal(f"{layer.compute_dtype}, as in {_checks.describe(layer)}", "Use float32")
    if type(optimizer) not in _OPTIMIZERS:
        advice = "Use SGD, RMSprop or Adam, each of which takes `weight_decay`"
        raise _refusal(f"the optimiser {type(optimizer).__name__}", advice)
    for option in "gradient_accumulation_steps", "ema_overwrite_frequency":
        if getattr(optimizer, option):
            raise _refusal(f"an optimiser with `{option}`", "Use `update_every` for fewer updates")
    if feed.coverage:
        raise _refusal("intervals, which `coverage` asks for", "Make the learner without it")
    if texts := [x.name for x in pure.graph.inputs if x.dtype == "string"]:
        raise _refusal(f"text, as in input '{texts[0]}'", "Let the model start from ids")
    if feed.inputs.readings and pure.clock.hop > _LONGEST_HOP:
        what = f"`standardize` or `guard` with a hop over {_LONGEST_HOP}"
        raise _refusal(what, 'Scale in the model, and use `guard="updates"`')
    if pure.random_rules:
        raise _refusal(f"the noise of {pure.random_rules[0].call}", "Leave that layer out")
    if pure.noises:
        _checks.warn(
            f"{pure.noises[0][0].call} drops values or adds noise in training. A file draws no "
            "random numbers, so it learns without that, as it would at a rate of 0."
        )


def _refusal(what: str, advice: str) -> ValueError:
    return ValueError(f"A file that learns does not cover {what}. {advice}.")
