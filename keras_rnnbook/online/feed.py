"""All that stands between a raw feed and a learner's model, on the way in and on the way out."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_rnnbook._types import Arrays, Mask
from keras_rnnbook.data.outliers import Codes
from keras_rnnbook.graph import Batch
from keras_rnnbook.online.guard import Handling
from keras_rnnbook.online.inputs import Inputs, Lag
from keras_rnnbook.online.memory import Memory, only
from keras_rnnbook.online.outputs import Output, counted_steps, measured
from keras_rnnbook.online.readings import Read
from keras_rnnbook.online.scores import Bounded, RunningError
from keras_rnnbook.training import Objective


class Arrival(NamedTuple):
    due: Batch  # the steps whose targets have come, with those as the model takes them
    raw: list[np.ndarray]  # the targets as they came
    counted: np.ndarray
    reads: dict[int, Read | None]
    told: list[str]


class Feed(Memory):
    def __init__(
        self,
        objective: Objective,
        delay: int,
        standardize: bool | str,
        guard: bool | str,
        coverage: float | None,
        error_codes: Codes,
    ) -> None:
        self._model, self.coverage = objective.model, coverage
        handling = Handling(bool(standardize), guard is True, guard is True, error_codes)
        hops, within = divmod(delay, hop := self._model.clock.hop)
        if within:
            raise ValueError(
                f"Expected `delay` to be a multiple of the model's hop, {hop}, as it counts input "
                f"steps. Received: delay={delay}"
            )
        self.inputs = Inputs(self._model, handling)
        self.lag = Lag(self._model, hops)
        handling = handling._replace(standardize=standardize is True, role="target")
        self.outputs = {
            place: Output(self._model, index, hops, handling, coverage)
            for place, index in measured(objective).items()
        }
        self.raw_targets = [place for place, x in self.outputs.items() if x.readings]
        if coverage and not self.outputs:
            raise ValueError(
                "Expected a loss that is a distance, such as MSE, as `coverage` is for intervals "
                f"around a value. Received: {[term.loss.name for term in objective.terms]}"
            )

    def parts(self) -> Mapping[str, Memory]:
        outputs = {f"outputs{place}/": output for place, output in self.outputs.items()}
        return {"inputs/": self.inputs, "lag/": self.lag, **outputs}

    def arrival(self, batch: Batch) -> Arrival:
        due = self.lag(batch)
        targets, counted, reads, told = list(due.targets), counted_steps(self._model, due), {}, []
        for place, output in self.outputs.items():
            targets[place], reads[place], own = output.read(targets[place], counted)
            told += own
        return Arrival(due._replace(targets=targets), list(due.targets), counted, reads, told)

    def results(
        self,
        outputs: Arrays,
        present: Batch,
        arrival: Arrival,
        last: Mask,
        seen: tf.Tensor,
        interval: bool,
    ) -> Any:
        """Scores outputs that are laid out as in a batch, and returns them as the model would."""
        model, radii = self._model, {}
        for place, output in self.outputs.items():
            i, read = output.index, arrival.reads[place]
            made = outputs[i] = output.in_units(outputs[i], read)
            if not (signal := model.graph.outputs[i]).is_sequence:
                made = only(np.asarray(last), made)
            elif signal.timing.warm_up:
                begun = np.asarray(model.mask_of(present, signal, seen))
                made = only(model.clock.fold(begun, signal.timing), made)
            radii[i] = output.score(made, arrival.raw[place], arrival.counted, read)

        def unfolded(i: int, y: Any) -> np.ndarray:
            signal = model.graph.outputs[i]
            return model.clock.unfold(y, signal.timing) if signal.is_sequence else y[last]

        radii = {i: unfolded(i, radius) for i, radius in radii.items() if interval}
        outputs = [unfolded(i, y) for i, y in enumerate(outputs)]
        return self._shown(outputs, radii, present, seen)

    def predictions(
        self, outputs: Arrays, batch: Batch, seen: tf.Tensor, rows: np.ndarray, interval: bool
    ) -> Any:
        """The same for outputs that are only tried from some `rows`, and have no target."""
        radii = {}
        for output in self.outputs.values():
            y = outputs[output.index] = output.in_units(outputs[output.index])
            if interval and output.intervals:
                radius = output.intervals.radius(rows).reshape(len(y), 1, -1)
                radii[output.index] = radius.repeat(y.size // radius.size, 1).reshape(y.shape)
        return self._shown(outputs, radii, batch, seen)

    def conditioning(self) -> dict[str, np.ndarray]:
        """Those of its `arrays` that bear on what is learned, and not only on the scores."""
        parts = self._conditioners().items()
        return {prefix + key: x for prefix, part in parts for key, x in part.arrays().items()}

    def restore_conditioning(self, arrays: Mapping[str, np.ndarray]) -> None:
        for prefix, part in self._conditioners().items():
            part.restore(arrays, prefix)

    def error(self) -> RunningError:
        found = {output.index: output.error() for output in self.outputs.values()}
        each = [found.get(i, (np.nan, np.nan)) for i in range(len(self._model.graph.outputs))]
        return RunningError(*map(self._model.graph.pack_outputs, zip(*each, strict=True)))

    def check_interval(self, interval: bool) -> None:
        if interval and not self.coverage:
            raise ValueError(
                "Expected a learner that calibrates intervals, for `interval=True`. Make it with "
                "a coverage, as in `OnlineLearner(model, coverage=0.9)`."
            )

    def _conditioners(self) -> dict[str, Memory]:
        targets = {
            f"outputs{i}/readings/": x.readings for i, x in self.outputs.items() if x.readings
        }
        return {"inputs/": self.inputs, "lag/": self.lag, **targets}

    def _shown(self, outputs: Arrays, radii: dict[int, Any], batch: Batch, seen: tf.Tensor) -> Any:
        def packed(ys: Arrays) -> Any:
            return self._model.graph.pack_outputs(list(map(np.asarray, present(ys))))

        def bound(sign: int) -> Any:
            return packed([y + sign * radii.get(i, np.nan) for i, y in enumerate(outputs)])

        present = partial(self._model.hide_warm_up, batch=batch, seen=seen)
        return Bounded(packed(outputs), bound(-1), bound(1)) if radii else packed(outputs)
