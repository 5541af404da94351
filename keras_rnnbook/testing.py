"""The conformance checks for a cell of your own."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import ArrayLike, Arrays
from keras_rnnbook.cells.base import Cell, get_state_sizes
from keras_rnnbook.cells.elementwise import map_weights_to_units
from keras_rnnbook.gradients import RTRL
from keras_rnnbook.graph import CausalModel, Chunk, ModelStep, StepRunner
from keras_rnnbook.layers.masking import MaskNaN
from keras_rnnbook.layers.rnn import RNN
from keras_rnnbook.training import Model, Sequential
from keras_rnnbook.verification import Case, InputGenerator, default_tolerance
from keras_rnnbook.verification.chunks import ArrayState, run_in_chunks
from keras_rnnbook.verification.comparison import compare
from keras_rnnbook.verification.inputs import WEIGHTS, scattered_padding_mask

__all__ = ["check_cell"]

_BATCH_SIZE = 3
_LENGTH = 6
_FLOAT64_TOLERANCE = 1e-9
_FINITE_DIFFERENCE_STEP = 1e-6
_FINITE_DIFFERENCE_TOLERANCE = 1e-6


def check_cell(
    cell: Cell,
    features: int = 3,
    reference: Callable[[Arrays, np.ndarray], np.ndarray] | None = None,
) -> None:
    """Check that a cell has every property which the library relies on.

    It checks copies with random weights, and leaves `cell` as it is. It compares whole sequences
    with single time steps and chunks, a batch element with its batch, padded sequences with
    unpadded ones, and BPTT with finite differences and RTRL. It also checks the declared
    recurrence, XLA, dtypes, saving, and use in `keras.layers.RNN`.

    Args:
        cell: The cell, built or not.
        features: The number of input features to try.
        reference: Your own implementation in NumPy, `(weights, x) -> outputs`. It takes the list
            of the cell's weights and `(batch, time, features)`, and gives `(batch, time, units)`.

    Raises:
        AssertionError: If the cell fails any check. The message names each of them.
        ValueError: If `cell` is not an `rb.cells.Cell`.

    Examples:
        >>> rb.testing.check_cell(rb.cells.GRUCell(2))  # doctest: +SKIP
    """
    if not isinstance(cell, Cell):
        raise ValueError(f"Expected an instance of `rb.cells.Cell`. Received: cell={cell!r}")
    checker = _CellChecker(cell, features)
    checks: dict[str, Callable[[], None]] = {}
    if reference is not None:
        checks["reference"] = partial(checker.check_reference, reference)
    checks |= {
        "chunks": checker.check_chunks,
        "batch_elements": checker.check_batch_elements,
        "padding": checker.check_padding,
        "gradients": checker.check_gradients,
        "rtrl": checker.check_rtrl,
        "recurrence": checker.check_recurrence,
        "xla": checker.check_xla,
        "dtypes": checker.check_dtypes,
        "saving": checker.check_saving,
        "keras_rnn": checker.check_keras_rnn,
    }
    failures = []
    for name, check in checks.items():
        try:
            check()
        except Exception as error:
            failures.append(f"- {name}: {type(error).__name__}: {str(error).strip()}")
    if failures:
        raise AssertionError("\n".join([f"{type(cell).__name__} fails these checks:", *failures]))


class _CellChecker:
    """Holds a float64 model around a copy of a cell, with inputs `x` and its outputs `y`."""

    def __init__(self, cell: Cell, features: int) -> None:
        self.cell = cell
        self.features = features
        self.generator = InputGenerator()
        self.x = self.generator.sample((_BATCH_SIZE, _LENGTH, features), "float64")
        self.model = self._build_model("float64")
        shapes = [weight.shape for weight in self.model.weights]
        self.weights = [self.generator.sample(shape, "float64", WEIGHTS) for shape in shapes]
        self.model.set_weights(self.weights)
        self.y = self.model(self.x).numpy()

    def check_reference(self, reference: Callable[[Arrays, np.ndarray], np.ndarray]) -> None:
        _assert_close(self.y, reference(self.weights, self.x))

    def check_chunks(self) -> None:
        """Check that a stream gives the same outputs, in single time steps and in longer chunks."""
        model = CausalModel(self.model, "A stream")
        step = ModelStep(model)
        runner = StepRunner(step, model.unroll_policy)

        def run(state: ArrayState, chunk: Chunk) -> tuple[ArrayState, Arrays]:
            all_valid = np.ones(chunk.inputs[0].shape[:2], bool)
            return runner(state, Chunk(chunk.inputs, all_valid))

        (streamed,), _ = run_in_chunks(step, Case([self.x]), run, edges=[0, 1, 2, _LENGTH])
        _assert_close(streamed, self.y)

    def check_batch_elements(self) -> None:
        """Check that a batch element's outputs depend neither on its place nor on the others."""
        x = self.x[::-1].copy()
        x[-1] *= 5
        _assert_close(self.model(x)[0], self.y[-1])

    def check_padding(self) -> None:
        """Check that padding changes no valid output, and that an empty sequence gives zeros."""
        mask = scattered_padding_mask(_BATCH_SIZE, _LENGTH, phase=0)
        mask[0] = False
        padded = np.full((*mask.shape, self.features), np.nan)
        padded[mask] = np.concatenate(self.x[1:])
        y = self.model(padded).numpy()
        _assert_close(y[mask], np.concatenate(self.y[1:]))
        _assert_close(y[0], np.zeros_like(y[0]))

    def check_gradients(self) -> None:
        """Check BPTT against a finite difference in a random direction, for each weight."""
        gradients = self._gradients("bptt")
        for index, weight in enumerate(self.model.weights):
            if not weight.trainable:
                continue
            direction = self.generator.sample(weight.shape, "float64")
            change = _FINITE_DIFFERENCE_STEP * direction
            rise = self._loss_after(index, change) - self._loss_after(index, -change)
            slope = rise / (2 * _FINITE_DIFFERENCE_STEP)
            _assert_close(np.sum(gradients[index] * direction), slope, _FINITE_DIFFERENCE_TOLERANCE)

    def check_rtrl(self) -> None:
        by_bptt = self._gradients("bptt")
        by_rtrl = self._gradients(RTRL(block=2))
        for actual, expected in zip(by_rtrl, by_bptt, strict=True):
            _assert_close(actual, expected)

    def check_recurrence(self) -> None:
        """Check that the state depends on itself only as `recurrence_kind` declares."""
        cell = self.model.layers[-1].cell
        if cell.recurrence_kind == "dense":
            return
        if cell.recurrence_kind == "elementwise":
            map_weights_to_units(cell, self.features)
            return
        sizes = get_state_sizes(cell)
        state = tf.constant(self.generator.sample((1, sum(sizes)), "float64"))
        with tf.GradientTape() as tape:
            tape.watch(state)
            _, next_tensors = cell(self.x[:1, 0], tf.split(state, sizes, axis=1))
            next_state = tf.concat(next_tensors, axis=1)
        depends_on = tape.batch_jacobian(next_state, state, "zero")[0].numpy() != 0
        # Without a cycle, no path of dependencies is as long as the state.
        has_cycle = np.linalg.matrix_power(depends_on, len(depends_on)).any()
        assert not has_cycle, "the state feeds itself"

    def check_xla(self) -> None:
        if self.cell.supports_jit and _compat.xla_is_supported():
            _assert_close(tf.function(self.model, jit_compile=True)(self.x), self.y)
        _assert_close(tf.function(self.model)(self.x), self.y)

    def check_dtypes(self) -> None:
        for dtype in "float32", "mixed_float16":
            model = self._build_like_model(dtype)
            with tf.GradientTape() as tape:
                y = model(self.x)
            compute_dtype = model.layers[-1].compute_dtype
            assert y.dtype == compute_dtype, f"{dtype} gives {y.dtype}"
            _assert_close(y, self.y, default_tolerance(None, [compute_dtype]))
            for gradient in tape.gradient(y, model.trainable_weights):
                assert np.isfinite(gradient).all(), f"a gradient is not finite in {dtype}"

    def check_saving(self) -> None:
        """Check that the config holds the cell's settings, and that a saved model loads."""
        model = self._build_like_model("float32")
        rebuilt = vars(model.layers[-1].cell)
        for name, value in vars(self.cell).items():
            is_public = not name.startswith("_") and name != "built"
            if is_public and isinstance(value, int | float | str):
                assert rebuilt.get(name) == value, f"`get_config` loses {name}={value!r}"
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.keras")
            model.save(path)
            loaded = keras.saving.load_model(path, _compat.custom_objects(self.cell))
            _assert_close(loaded(self.x), model(self.x))

    def check_keras_rnn(self) -> None:
        _assert_close(self._build_like_model("float64", in_keras_rnn=True)(self.x), self.y)

    def _build_model(self, dtype: str, in_keras_rnn: bool = False) -> Sequential:
        """Return a model around a new copy of the cell, which is rebuilt from its config."""
        policy = keras.config.dtype_policy()
        keras.config.set_dtype_policy(dtype)  # This reaches the sublayers that the cell builds.
        try:
            cell = _compat.clone_layer_with_dtype(self.cell, dtype)
            x = keras.Input((None, self.features), dtype=cell.variable_dtype)
            if in_keras_rnn:
                RNN(cell).build(x.shape)
                return Sequential([x, keras.layers.RNN(cell, return_sequences=True)])
            return Sequential([x, MaskNaN(), RNN(cell, return_sequences=True)])
        finally:
            keras.config.set_dtype_policy(policy)

    def _build_like_model(self, dtype: str, in_keras_rnn: bool = False) -> Sequential:
        """Return another model with the weights of the first."""
        model = self._build_model(dtype, in_keras_rnn)
        model.set_weights(self.weights)
        return model

    def _loss_after(self, index: int, change: np.ndarray) -> float:
        """Return the mean square of the outputs, plus any penalties, with one weight changed."""
        self.model.weights[index].assign(self.weights[index] + change)
        loss = np.mean(self.model(self.x).numpy() ** 2) + sum(map(float, self.model.losses))
        self.model.set_weights(self.weights)
        return float(loss)

    def _gradients(self, method: str | RTRL) -> Arrays:
        """Return the gradient of that loss as `fit` applies it, without dropout."""
        x = keras.Input((None, self.features), dtype="float64")
        layer = RNN(self.model.layers[-1].cell, return_sequences=True)
        model = Model(x, layer(x, training=False))
        model.compile(keras.optimizers.SGD(1.0), "mse", gradient=method)
        model.train_on_batch(self.x, np.zeros_like(self.y))
        pairs = zip(self.weights, model.get_weights(), strict=True)
        gradients = [before - after for before, after in pairs]
        model.set_weights(self.weights)
        return gradients


def _assert_close(
    actual: ArrayLike, expected: ArrayLike, tolerance: float = _FLOAT64_TOLERANCE
) -> None:
    """Raise an AssertionError unless two arrays agree. Values below 1 are judged as if 1."""
    actual = np.asarray(actual, float)
    expected = np.asarray(expected, float)
    if actual.shape != expected.shape:
        raise AssertionError(f"the shape is {actual.shape} instead of {expected.shape}")
    if (np.isfinite(actual) != np.isfinite(expected)).any():
        raise AssertionError("only one of the two results is finite")
    mismatch, error = compare([actual], [expected], tolerance, min_magnitudes=[1.0])
    if mismatch is not None:
        raise AssertionError(
            f"the results differ by {error:.2e}, over the tolerance of {tolerance}"
        )
