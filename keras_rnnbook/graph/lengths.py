"""The lengths of whole sequences on which a stream gives what the model's `call` gives.

A stride makes a branch round its length, so some models take only certain lengths. Whether one
does goes only by the remainder: the input steps that are left after the last whole hop.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from keras_rnnbook.graph.calls import Signals
from keras_rnnbook.graph.rules import StreamRule
from keras_rnnbook.graph.timing import HopClock
from keras_rnnbook.layers.streamable import NotCausalError

_LISTED_REMAINDERS = 8  # the most that a message spells out


class ValidLengths:
    """The lengths, in input steps, that a causal model takes.

    Attributes:
        shortest: The fewest steps that give each of the model's signals a step.
        remainders: For each remainder, whether the model takes lengths that have it.
        expected: The lengths that the model takes, as a phrase for a message.

    Raises:
        NotCausalError: If there are none.
    """

    def __init__(self, inputs: Signals, rules: Sequence[StreamRule], clock: HopClock) -> None:
        self._hop = clock.hop
        outputs = [y for rule in rules for y in rule.call.outputs if y.is_sequence]
        self.shortest = max([1, *(y.timing.shortest_input(1) for y in outputs)])
        self.remainders = np.ones(clock.hop, bool)
        self.expected = "any number of steps"
        for subject, holds in _conditions(inputs, rules, np.arange(clock.hop)):
            narrowed = self.remainders & holds
            if not narrowed.any():
                raise NotCausalError(
                    f"{subject} gets sequences whose steps fall at different times, or that fit it "
                    "at no length of the inputs. Crop or pad them, so that they have one length."
                )
            if (narrowed != self.remainders).any():
                self.remainders = narrowed
                self.expected = f"{self._describe_remainders()} for {subject}"

    def takes(self, length: int) -> bool:
        """Return whether the model takes this length, provided that it is long enough."""
        return bool(self.remainders[length % self._hop])

    def check_end(self, remainder: int) -> None:
        """Raise `ValueError` unless a sequence may end so many steps after its last whole hop."""
        if not self.takes(remainder):
            missing = self.steps_to_add(remainder)
            raise ValueError(
                f"Expected sequences of {self.expected}. Received a multiple of {self._hop} plus "
                f"{remainder}. Feed {missing} more steps, such as zeros, and then flush. Nothing "
                "has changed."
            )

    def takes_each(self, lengths: tf.Tensor) -> tf.Tensor:
        """Return `takes` for each entry of a tensor of lengths, none of which is negative."""
        return tf.gather(self.remainders.astype("float32"), lengths % self._hop) > 0

    def next_valid(self, length: int) -> int:
        """Return the first length from this one on that the model takes."""
        length = max(length, self.shortest)
        return length + self.steps_to_add(length)

    def steps_to_add(self, length: int) -> int:
        """Return the fewest steps to add to a length so that the model `takes` it."""
        return int(np.argmax(np.roll(self.remainders, -length)))

    def _describe_remainders(self) -> str:
        remainders = list(map(str, np.flatnonzero(self.remainders)))
        whole_hops = f"a multiple of {self._hop} steps"
        if remainders == ["0"]:
            return whole_hops
        if len(remainders) > _LISTED_REMAINDERS:
            remainders = [*remainders[: _LISTED_REMAINDERS - 1], "...", remainders[-1]]
        return f"{whole_hops} plus {' or '.join(remainders)}"


def first_remainder(inputs: Signals, rules: Sequence[StreamRule], clock: HopClock) -> int:
    """Return the first remainder at which a model's branches fit, whatever its rules expect."""
    fits = np.ones(clock.hop, bool)
    certain_rules = [rule for rule in rules if not rule.guesses_length]
    for _, holds in _conditions(inputs, certain_rules, np.arange(clock.hop)):
        fits &= holds
    return int(np.argmax(fits))


def _conditions(
    inputs: Signals, rules: Sequence[StreamRule], lengths: np.ndarray
) -> Iterator[tuple[str, np.ndarray | bool]]:
    """Yield the name of each input or call that limits the length, and which lengths suit it."""
    for x in inputs:
        yield f"input '{x.name}'", lengths % x.timing.hop.numerator == 0
    for rule in rules:
        call = rule.call
        if rule.reads_only_batch_size:
            continue
        steps = call.timing.steps(lengths)
        yield str(call), rule.takes_length(steps)
        for x in call.inputs:
            if x.is_sequence:
                yield str(call), x.timing.steps(lengths) == steps
