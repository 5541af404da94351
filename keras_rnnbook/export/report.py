"""What an export tells its caller."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import tensorflow as tf

from keras_rnnbook.export.host import root_logger_kept


class ExportError(RuntimeError):
    """The model could not be converted, or the result disagreed with Keras. Nothing was written.

    >>> issubclass(rb.export.ExportError, RuntimeError)
    True
    """


@dataclass(frozen=True, repr=False)
class Report:
    """What was written. It prints as a table.

    Attributes:
        layers: What each recurrent layer became, by its name.
        inputs, outputs: The dtype and shape of each tensor, by name. For a SavedModel they are
            those of `serving_default`.
        signatures: A SavedModel's signatures.
        error: The largest difference from Keras, as a share of that output's largest value, apart
            from what rounding alone explains. None if the check was skipped.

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

    def __repr__(self) -> str:
        groups = {"layer": self.layers, "input": self.inputs, "output": self.outputs}
        rows = [(kind, *item) for kind, group in groups.items() for item in group.items()]
        own = [row for row in rows if row[1].removeprefix("next_").startswith("state_learner_")]
        if own:  # Dozens of them would bury the model's.
            rows = [row for row in rows if row not in own]
            rows.append(("state", "state_learner_*", f"{len(own) // 2} pieces, in and out"))
        width = max(len(name) for _, name, _ in rows)
        lines = [f"{kind:<7} {name:<{width}}  {text}" for kind, name, text in rows]
        if self.signatures:
            lines.append(f"signatures: {', '.join(self.signatures)}")
        error = "not checked" if self.error is None else f"{self.error:.1e}"
        return "\n  ".join([str(self.path), *lines, f"largest error against Keras: {error}"])


def describe(specs: dict[str, tf.TensorSpec]) -> dict[str, str]:
    def sizes(shape: tf.TensorShape) -> str:
        return "…" if shape.rank is None else ", ".join(str(n or "?") for n in shape)

    return {name: f"{spec.dtype.name} ({sizes(spec.shape)})" for name, spec in specs.items()}


@contextmanager
def failing_as(stage: str, advice: str = "") -> Iterator[None]:
    """Runs other libraries' code. Its errors become an `ExportError` that names the stage."""
    try:
        with root_logger_kept():
            yield
    except (ExportError, OSError):
        raise
    except Exception as error:
        cause = str(error).strip() or type(error).__name__
        # A converter's message can hold a whole graph, which would bury the advice.
        raise ExportError(
            f"{stage}. {advice} The cause: {cause[:600]}" if advice else f"{stage}: {cause}"
        ) from error
