"""Words what a learner's call has met as warnings."""

from typing import NamedTuple

import keras
import numpy as np

from keras_rnnbook import _checks
from keras_rnnbook._types import Arrays
from keras_rnnbook.graph import reading
from keras_rnnbook.online.learning.compiled import CompiledLearner
from keras_rnnbook.online.learning.step import StepCounts
from keras_rnnbook.online.learning.time_steps import Steps
from keras_rnnbook.online.preprocessing.preprocessor import describe_events
from keras_rnnbook.training import compile_state


class Warnings(NamedTuple):
    """What a call has to warn of. It does so last, so that all is in order even if that raises."""

    messages: tuple[str, ...] = ()
    discarded_values: int = 0

    def extended(self, messages: list[str], discarded_values: int = 0) -> "Warnings":
        """Return these warnings and some more."""
        return Warnings((*self.messages, *messages), self.discarded_values + discarded_values)

    def emit(self, model: keras.Model | None) -> None:
        """Issue the warnings of a learner with this model."""
        for message in self.messages:
            _checks.warn(f"{message}. The learner goes on.", RuntimeWarning)
        if self.discarded_values:
            compile_state(model).warn_about_discarded(self.discarded_values)


def describe_readings(
    compiled: CompiledLearner,
    raw: Steps,
    nonfinite: np.ndarray,
    input_events: Arrays,
    target_events: Arrays,
) -> list[str]:
    """Return the messages about a chunk's readings. The last three are as in `StepResult`."""
    graph = compiled.model.graph
    feed = compiled.feed
    messages = []
    if nonfinite.any():
        scope = ", each with its hop" if compiled.model.clock.hop > 1 else ""
        messages.append(f"Skipping {reading.describe_nonfinite(nonfinite)}{scope}")
    for i, events in zip(feed.inputs, input_events, strict=False):
        source = f"input '{graph.inputs[i].name}'"
        messages += describe_events(events, raw.inputs[i].reshape(events.shape), source)
    for i, events in zip(feed.targets, target_events, strict=False):
        source = f"target '{graph.output_names[feed.measured[i]]}'"
        messages += describe_events(events, raw.targets[i].reshape(events.shape), source)
    return messages


def describe_updates(counts: StepCounts) -> list[str]:
    """Return the messages about updates that were left out or held back."""
    messages = []
    if counts.nonfinite_updates:
        messages.append(
            "Left out a gradient, state or influence that was not finite in "
            f"{counts.nonfinite_updates} update(s)"
        )
    if counts.diverging_updates:
        messages.append(
            f"Held back {counts.diverging_updates} diverging update(s). If that goes on, lower the "
            "learning rate"
        )
    return messages
