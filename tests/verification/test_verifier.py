"""The verifier itself, on a running sum that a fake back end computes in NumPy."""

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

from keras_rnnbook.graph import Input, StepFunction, Timing
from keras_rnnbook.verification import Case, InputGenerator, verifier
from keras_rnnbook.verification.chunks import RunResult, run_in_chunks
from keras_rnnbook.verification.inputs import EXTREMES, with_one_nan

X = InputGenerator().sample((3, 8, 2), "float32")


class RunningSum(StepFunction):
    def __init__(self, batch_size=None, length=None):
        self.inputs = {"x": Input(tf.TensorSpec((batch_size, length, 2)), Timing())}
        self.outputs = {"sums": Timing(), "total": None}
        self.state = {"total": tf.TensorSpec((batch_size, 2))}

    def __call__(self, weights, state, chunk):
        sums = state["total"][:, None] + tf.cumsum(chunk.inputs[0], axis=1)
        return {"total": sums[:, -1]}, [sums, sums[:, -1]]


def back_end(change=lambda sums: sums, shapes=None):
    """Return a callable like a file's, which applies `change` to its first output."""

    def run(state, chunk):
        (x,) = chunk.inputs
        if shapes is not None:
            shapes.append(x.shape[:2])
        sums = state["total"][:, None] + x.cumsum(axis=1)
        return {"total": sums[:, -1]}, [change(sums), sums[:, -1]]

    return run


def reference(case, perturb):
    (x,) = case.inputs
    sums = (perturb(x) if perturb else x).cumsum(axis=1)
    return RunResult([sums, sums[:, -1]])


def test_a_correct_step_function_passes_and_its_final_state_is_returned():
    passed = verifier.verify(RunningSum(), reference, [Case([X])])
    assert passed.error < 1e-6 and passed.compared_values
    assert_allclose(passed.results[0].state["total"], X.sum(axis=1), atol=1e-5)


@pytest.mark.parametrize(
    ("sizes", "chunks"), [((None, None), [(3, 1), (3, 2), (3, 5)]), ((1, 4), [(1, 4)] * 6)]
)
def test_chunks_are_uneven_unless_their_shape_is_fixed(sizes, chunks):
    shapes = []
    verifier.verify(RunningSum(*sizes), reference, [Case([X])], back_end(shapes=shapes))
    assert shapes == chunks


def test_outputs_of_each_chunk_are_stacked_and_a_case_can_give_the_state():
    step = RunningSum()
    step.summarizes_each_chunk = True
    case = Case([X], state={"total": np.ones((3, 2), "float32")})
    (_, totals), _ = run_in_chunks(step, case, back_end())
    assert_allclose(totals, 1 + X.cumsum(axis=1), atol=1e-5)


@pytest.mark.parametrize(
    ("change", "error"),
    [
        (lambda sums: 1.001 * sums, verifier.ValueMismatchError),
        (lambda sums: sums[..., :1], verifier.ShapeMismatchError),
        (np.nan_to_num, verifier.HiddenNaNError),
        (lambda sums: sums[:, [3]], verifier.RunError),
    ],
)
def test_each_fault_has_its_error(change, error):
    cases = [Case([X]), Case([with_one_nan(X, 0.5)], compares_nans=True)]
    with pytest.raises(error):
        verifier.verify(RunningSum(), reference, cases, back_end(change))


def test_a_state_that_the_reference_gives_is_compared_too():
    def with_wrong_state(case, perturb):
        return reference(case, perturb)._replace(state={"total": np.zeros((3, 2))})

    with pytest.raises(verifier.ValueMismatchError, match="next_state_total"):
        verifier.verify(RunningSum(), with_wrong_state, [Case([X])], back_end())


def test_only_an_optional_case_is_excused_by_chaos_or_skipped():
    def chaotic(case, perturb):
        sums, total = reference(case, None).outputs
        return RunResult([sums + (0.1 if perturb else 0), total])

    def refusing(case, perturb):
        raise ValueError("too long")

    step = RunningSum()
    run = back_end(lambda sums: sums + 0.1)
    optional = [Case([X], optional=True)]
    assert verifier.verify(step, chaotic, optional, run).error < 1e-6
    assert not verifier.verify(step, refusing, optional, run).compared_values
    with pytest.raises(verifier.ValueMismatchError):
        verifier.verify(step, chaotic, [Case([X])], run)
    with pytest.raises(ValueError, match="too long"):
        verifier.verify(step, refusing, [Case([X])], run)


def test_generated_values_fit_their_dtype():
    generator = InputGenerator()
    assert generator.sample((999,), "int8", vocabulary_size=300).min() >= 0
    assert generator.sample((999,), "uint8", EXTREMES["large"]).max() < 50
    assert generator.sample((), "string").dtype == object
