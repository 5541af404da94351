import numpy as np
import tensorflow as tf
from reference.tools import MASK, assert_close, hide, normal

from keras_rnnbook.ops import masks

X = normal(*MASK.shape, 2)
VALID = tf.constant(MASK)


def test_select_hides_masked_nan_from_values_and_gradients():
    x = tf.Variable(hide(X))
    with tf.GradientTape() as tape:
        y = masks.select(VALID, x) ** 2
    kept = X * MASK[..., None]
    assert_close([y, tape.gradient(y, x)], [kept**2, 2 * kept], 1e-12)


def test_lengths_and_ends_of_a_mask():
    assert_close(masks.lengths(VALID), np.array([4, 3, 3, 0, 6]), 0)
    assert_close(masks.end_positions(VALID), np.array([4, 6, 6, 0, 6]), 0)
    assert_close(masks.end_positions(VALID[:, :0]), np.zeros(5), 0)


def test_pack_moves_the_masks_valid_steps_to_the_front():
    packed, first = masks.pack(tf.constant(X), VALID), masks.first_valid_step(tf.constant(X), VALID)
    for row, valid in enumerate(MASK):
        assert_close(packed[row, : valid.sum()], X[row, valid], 0)
        assert_close(first[row], X[row, valid.argmax()], 0)


def test_output_after_holds_the_last_output_across_masked_steps():
    held, expected = normal(5, 2), np.empty_like(X)
    actual = masks.output_after(
        masks.pack(tf.constant(X), VALID), held, masks.cumulative_lengths(VALID)
    )
    for t in range(MASK.shape[1]):
        expected[:, t] = held = np.where(MASK[:, t, None], X[:, t], held)
    assert_close(actual, expected, 0)
