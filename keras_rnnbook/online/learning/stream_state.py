"""Keeps the state of a learner's step between calls, and runs whole chunks through the step."""

import math
from collections.abc import Mapping
from typing import Literal, Self

import numpy as np

from keras_rnnbook.graph import NamedState
from keras_rnnbook.online.component import NEW, DelayBuffer, select_elements, shallow_copy
from keras_rnnbook.online.learning.compiled import CompiledLearner, join_blocks
from keras_rnnbook.online.learning.step import StepCounts, StepResult
from keras_rnnbook.online.learning.time_steps import Steps, blank_steps
from keras_rnnbook.online.named_state import to_names

_WAITING_COUNT = "waiting_count"


class StreamState:
    """The named state of a `LearnerStep`, without what the model's variables hold.

    Attributes:
        compiled: The programs that it is run by.
        batch_size: The number of streams. It is zero before the first chunk.
        tensors: What the step takes and gives, by name. The mapping is replaced, never changed.
        long_delays: For each delayed tensor that is longer than a block, its later time steps.
    """

    def __init__(self, compiled: CompiledLearner) -> None:
        self.compiled = compiled
        self._hop_by_hop: bool | None = None  # the form of the program that ran last
        self.assign(to_names(compiled.empty_state), 0)

    def copy(self) -> Self:
        """Return a state that goes on from here without affecting this one."""
        clone = shallow_copy(self)
        clone.long_delays = {name: x.copy() for name, x in self.long_delays.items()}
        return clone

    def arrays(self) -> dict[str, np.ndarray]:
        """Return a copy of each state tensor, by name."""
        arrays = {name: np.array(x) for name, x in self.tensors.items()}
        for name, buffer in self.long_delays.items():
            arrays[name] = np.concatenate([arrays[name], buffer.held], axis=1)
        return arrays

    def assign(self, arrays: Mapping[str, np.ndarray], batch_size: int) -> None:
        """Go on from a state as `arrays` returns it."""
        self.batch_size = batch_size
        self.tensors = {
            name: np.array(arrays[name]) for name in to_names(self.compiled.empty_state)
        }
        # The step copies its delay buffer at each call, so it gets only what a block can reach.
        self.long_delays: dict[str, DelayBuffer] = {}
        reach = self.compiled.block_hops
        for name, x in self.tensors.items():
            if name.startswith("delayed/") and x.shape[1] > reach:
                self.tensors[name] = x[:, :reach].copy()
                buffer = self.long_delays[name] = DelayBuffer(x.shape[1] - reach, x.shape[2:])
                buffer.held = x[:, reach:]

    def hidden(self) -> NamedState:
        """Return the model's state, from which it predicts, by the model's names."""
        return {name: self.tensors[f"hidden/{name}"] for name in self.compiled.model.state_specs}

    def scaling(self, part: Literal["inputs", "targets"], index: int) -> tuple[np.ndarray, ...]:
        """Return the mean and the deviation, `(channels,)`, of a standardised input or target."""
        mean = np.asarray(self.tensors[f"{part}/{index}/scaler/mean"])
        variance = np.asarray(self.tensors[f"{part}/{index}/scaler/variance"])
        return mean[0], np.sqrt(variance[0])

    def run(self, chunk: Steps) -> tuple[StepResult, StepCounts]:
        """Predict a chunk and learn from it, block by block. The model's variables change."""
        length = chunk.mask.shape[1]
        results = []
        counts = StepCounts(0, 0, 0, 0)
        start = 0
        while start < length:
            # Each block ends with a window, so only the chunk's last time steps have to wait.
            stop = start + self.compiled.block_hops - self._waiting_count()
            block = chunk.between(start, stop)
            hop_by_hop = self._changes_within_window(block)
            result, block_counts = self._run_block(
                block, counts.summary_targets > 0, stop >= length, hop_by_hop
            )
            results.append(result)
            counts = StepCounts(*(block_counts + counts))
            start = stop
        return join_blocks(results), counts

    def close_window(self) -> StepCounts:
        """Learn from the time steps that wait for their window to fill."""
        count = self._waiting_count()
        if not count or not np.asarray(self.tensors["waiting/mask"])[:, -count:].any():
            return StepCounts(0, 0, 0, 0)
        nothing = self._empty_block()
        # The model may have changed since, so a program that is traced already must do it.
        hop_by_hop = self._hop_by_hop
        if hop_by_hop is None:
            hop_by_hop = self._changes_within_window(nothing)
        _, counts = self._run_block(nothing, True, True, hop_by_hop)
        return StepCounts(*counts)

    def trace(self) -> None:
        """Run the Python code of the model and its losses, and change nothing."""
        self.compiled.trace_block(self.tensors, self._empty_block(), hop_by_hop=False)

    def select(self, elements: np.ndarray) -> None:
        """Go on with the batch elements of these indices, among which may be `NEW`."""
        arrays = self.arrays()
        fresh = self.compiled.fresh_state(1)
        for name, empty in to_names(self.compiled.empty_state).items():
            if empty.shape[:1] == (0,):
                arrays[name] = select_elements(arrays[name], elements, fresh[name][0])
        self.assign(arrays, len(elements))
        self._hop_by_hop = None

    def restart(self, batch_size: int, hidden: list[np.ndarray]) -> None:
        """Start so many new streams, from a state of the model or from zeros if that is empty."""
        self.select(np.full(batch_size, NEW))
        tensors = dict(self.tensors)
        for i, (name, x) in enumerate(zip(self.compiled.model.state_specs, hidden, strict=False)):
            tensors[f"hidden/{name}"] = tensors[f"carry/state/{i}"] = x
        if _WAITING_COUNT in tensors:
            tensors[_WAITING_COUNT] = np.asarray(self.compiled.empty_state.waiting_count)
        self.tensors = tensors

    def delay_bytes_per_element(self) -> int:
        """Return the memory that each batch element takes for its delayed inputs."""
        delayed = to_names(self.compiled.empty_state.delayed).values()
        return sum(x.itemsize * math.prod(x.shape[1:]) for x in delayed)

    def _run_block(
        self, block: Steps, had_summary_target: bool, is_last: bool, hop_by_hop: bool
    ) -> tuple[StepResult, np.ndarray]:
        tensors, result, counts = self.compiled.run_block(
            self.tensors, block, had_summary_target, is_last, hop_by_hop
        )
        length = block.mask.shape[1]
        for name, buffer in self.long_delays.items():
            # The newest time steps go to the back of the queue, and those at its front move up.
            near = np.array(tensors[name])
            newest = near[:, near.shape[1] - length :]
            newest[:] = buffer(newest)
            tensors = {**tensors, name: near}
        self.tensors = tensors
        self._hop_by_hop = hop_by_hop
        return result, counts

    def _changes_within_window(self, block: Steps) -> bool:
        """Return whether an input without a time axis, such as a set point, does so."""
        window_size = self.compiled.window_size
        for i, signal in enumerate(self.compiled.model.graph.inputs):
            if signal.is_sequence or window_size == 1:
                continue
            due = block.inputs[i]
            if (delayed := self.tensors.get(f"delayed/inputs/{i}")) is not None:
                due = np.concatenate([delayed, due], axis=1)[:, : due.shape[1]]
            waiting = np.asarray(self.tensors[f"waiting/inputs/{i}"])
            x = np.concatenate([waiting[:, window_size - 1 - self._waiting_count() :], due], axis=1)
            is_inside = np.arange(1, x.shape[1]) % window_size != 0
            if (x[:, 1:] != x[:, :-1])[:, is_inside].any():
                return True
        return False

    def _empty_block(self) -> Steps:
        """Return a block of no hops, with the dtypes of a raw one."""
        feed = self.compiled.feed
        inputs, mask, targets = blank_steps(self.compiled.objective, self.batch_size, 0)
        inputs = [x.astype(float) if i in feed.inputs else x for i, x in enumerate(inputs)]
        targets = [y.astype(float) if i in feed.targets else y for i, y in enumerate(targets)]
        return Steps(inputs, mask, targets)

    def _waiting_count(self) -> int:
        return int(self.tensors.get(_WAITING_COUNT, 0))
