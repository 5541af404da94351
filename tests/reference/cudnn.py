"""A stand-in for the operation `CudnnRNNV3`, with the equations and the layout of cuDNN."""

import tensorflow as tf


def cudnn_rnn(input, input_h, input_c, params, rnn_mode, sequence_lengths, time_major, **_):
    assert not time_major
    gates = {"lstm": 4, "gru": 3}[rnn_mode]
    features, units = input.shape[2], input_h.shape[2]
    sizes = [gates * units * n for n in (features, units, 1, 1)]
    w, r, b_w, b_r = tf.split(params, sizes)
    w, r = tf.reshape(w, [-1, features]), tf.reshape(r, [-1, units])
    # The real operation refuses these.
    tf.debugging.assert_positive(tf.size(input))
    tf.debugging.assert_positive(sequence_lengths)

    def step(state, t):
        h, c = state
        from_x = tf.split(tf.matmul(input[:, t], w, transpose_b=True) + b_w, gates, 1)
        from_h = tf.split(tf.matmul(h, r, transpose_b=True) + b_r, gates, 1)
        if rnn_mode == "lstm":
            i, f, g, o = map(tf.add, from_x, from_h)
            new_c = tf.sigmoid(f) * c + tf.sigmoid(i) * tf.tanh(g)
            new_h = tf.sigmoid(o) * tf.tanh(new_c)
        else:
            reset, update = (tf.sigmoid(from_x[k] + from_h[k]) for k in (0, 1))
            new_h = (1 - update) * tf.tanh(from_x[2] + reset * from_h[2]) + update * h
            new_c = c
        is_valid = (t < sequence_lengths)[:, None]
        return tf.where(is_valid, new_h, h), tf.where(is_valid, new_c, c)

    start = input_h[:, 0], (input_c if rnn_mode == "lstm" else input_h)[:, 0]
    steps = tf.shape(input)[1]
    h, c = tf.scan(step, tf.range(steps), start)
    is_valid = tf.sequence_mask(sequence_lengths, steps)[..., None]
    outputs = tf.where(is_valid, tf.transpose(h, [1, 0, 2]), 0)
    return outputs, h[-1][:, None], c[-1][:, None], None, None
