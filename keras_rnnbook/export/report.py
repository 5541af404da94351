"""What an export tells its caller: a report, or an error."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import tensorflow as tf

from keras_rnnbook.export.host import root_logger_kept

# A converter's message can hold a whole graph, which would bury the advice that comes with it.
MAX_CAUSE_LENGTH = 600
_LEARNER_STATE_PREFIX = "state_learner_"
_STREAM = "a stream: each call takes the next chunk"
_WHOLE_SEQUENCE = "a whole sequence: each call takes all of it, and remembers nothing"


class ExportError(RuntimeError):
    """The model could not be converted, or the result disagreed with Keras. Nothing was written.

    Examples:
        >>> issubclass(rb.export.ExportError, RuntimeError)
        True
    """


@dataclass(frozen=True)
class Footprint:
    """What the C code of a step needs. Sizes are in bytes.

    Attributes:
        constants: The weights and the other constants.
        code: The machine code, as estimated for a Cortex-M4 at `-Os`, without libm.
        state: The struct of one stream.
        stack: The local variables of a step, if none is kept in a register.
        operations: The most arithmetic operations in a step. A multiply-add counts as two.
    """

    constants: int
    code: int
    state: int
    stack: int
    operations: int

    @property
    def flash(self) -> int:
        """The constants and the code together."""
        return self.constants + self.code

    @property
    def ram(self) -> int:
        """The state and the stack together."""
        return self.state + self.stack


@dataclass(frozen=True, repr=False)
class Report:
    """Describes the file that an export has written. It prints as a table.

    Attributes:
        path: The file, the folder of a SavedModel, or the `.c` file beside its header.
        layers: What each recurrent layer became, by its name.
        inputs: The dtype and shape of each input, by name. For a SavedModel they are those of
            `serving_default`.
        outputs: The same for each output.
        signatures: The names of a SavedModel's signatures. It is empty for other files.
        error: The largest difference from Keras, as a share of that output's largest value, apart
            from what rounding alone explains. None if the verification was skipped.
        footprint: For C, the flash, the RAM and the operations of a step. None for other files.
        streaming: For LiteRT and C, True if a call takes the next chunk of a stream, and False if
            it takes one whole sequence. None for other files.

    Examples:
        >>> model = rb.Sequential([keras.Input((None, 3)), rb.layers.GRU(4, name="gru")])
        >>> rb.export.to_onnx(model, "model.onnx").layers
        {'gru': 'GRU node'}
    """

    path: Path
    layers: dict[str, str]
    inputs: dict[str, str]
    outputs: dict[str, str]
    signatures: tuple[str, ...]
    error: float | None
    footprint: Footprint | None = None
    streaming: bool | None = None

    def __repr__(self) -> str:
        rows = self._table_rows()
        width = max(len(name) for _, name, _ in rows)
        lines = [str(self.path)]
        if self.streaming is not None:
            lines.append(_STREAM if self.streaming else _WHOLE_SEQUENCE)
        lines += [f"{group:<7} {name:<{width}}  {text}" for group, name, text in rows]
        if self.signatures:
            lines.append(f"signatures: {', '.join(self.signatures)}")
        if size := self.footprint:
            lines += [
                f"flash: about {size.flash:,} bytes, of which {size.constants:,} are constants",
                f"RAM: {size.ram:,} bytes, of which {size.stack:,} are stack",
                f"operations in a step: {size.operations:,}",
            ]
        error = "not checked" if self.error is None else f"{self.error:.1e}"
        lines.append(f"largest error against Keras: {error}")
        return "\n  ".join(lines)

    def _table_rows(self) -> list[tuple[str, str, str]]:
        """Return the table's rows. A learner's dozens of state tensors share a single one."""
        groups = {"layer": self.layers, "input": self.inputs, "output": self.outputs}
        rows = []
        for group, entries in groups.items():
            for name, text in entries.items():
                if not name.removeprefix("next_").startswith(_LEARNER_STATE_PREFIX):
                    rows.append((group, name, text))
        learner_tensors = sum(name.startswith(_LEARNER_STATE_PREFIX) for name in self.inputs)
        if learner_tensors:
            summary = f"{learner_tensors} tensors, in and out"
            rows.append(("state", f"{_LEARNER_STATE_PREFIX}*", summary))
        return rows


def describe_specs(specs: Mapping[str, tf.TensorSpec]) -> dict[str, str]:
    """Return each tensor's dtype and shape as text, such as `float32 (?, ?, 3)`."""
    descriptions = {}
    for name, spec in specs.items():
        sizes = "…" if spec.shape.rank is None else ", ".join(str(n or "?") for n in spec.shape)
        descriptions[name] = f"{spec.dtype.name} ({sizes})"
    return descriptions


@contextmanager
def failing_as(stage: str, advice: str = "") -> Iterator[None]:
    """Run other libraries' code, and turn its errors into an `ExportError` that names the stage."""
    try:
        with root_logger_kept():
            yield
    except (ExportError, OSError):
        raise
    except Exception as error:
        cause = str(error).strip() or type(error).__name__
        if advice:
            message = f"{stage}. {advice} The cause: {cause[:MAX_CAUSE_LENGTH]}"
        else:
            message = f"{stage}: {cause}"
        raise ExportError(message) from error
