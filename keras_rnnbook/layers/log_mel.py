"""The layer that turns a waveform into log-mel frames."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks
from keras_rnnbook._types import Mask, Shape
from keras_rnnbook.engines import current_policy
from keras_rnnbook.ops import accumulation_dtype
from keras_rnnbook.ops.assertions import with_assertion

# An int8 export leaves the convolutions under this name scope in float32.
UNQUANTIZED_SCOPE = "rnnbook_unquantized"
_FLOOR = 1e-6


@keras.saving.register_keras_serializable("keras_rnnbook.layers")
class LogMel(keras.layers.Layer):
    """The log-mel spectrogram of a waveform, `(batch, samples, 1) -> (batch, frames, bins)`.

    Frame `t` starts at sample `t * frame_step`. Only whole frames count, so there is no padding
    and no look-ahead. A frame is multiplied by a periodic Hann window, and its power is the squared
    magnitude of its DFT of `frame_length` points, unscaled. Triangular filters of height 1 sum that
    power. They are evenly spaced from 0 Hz to half the sampling rate on the HTK mel scale,
    `1127 * ln(1 + hertz / 700)`, as in `tf.signal`. The result is `ln(sum + 1e-6)`.

    That floor suits samples between -1 and 1. Integers are taken at their value, so divide 16-bit
    samples by 32768. The layer has no weights. It computes in at least float32, also under mixed
    precision and in an int8 file. For a padded batch, put `MaskNaN` before it.

    Other libraries have other defaults, such as centred frames or decibels, and a model that was
    trained on their features needs those. The DFT is a convolution, because every format has one.
    Its table takes `4 * frame_length ** 2` bytes of an exported file.

    Args:
        sampling_rate: The samples in a second. It only places the filters: nothing is resampled.
        frame_length: The samples in a frame.
        frame_step: The samples from the start of one frame to that of the next.
        num_mel_bins: The number of filters.
        **kwargs: The arguments of `keras.layers.Layer`, such as `name` and `dtype`.

    Raises:
        ValueError: If an argument is not a positive integer, or a filter is so narrow that it
            holds no frequency of the DFT. In a call, if the input is not one channel of at least
            `frame_length` samples, or is in half precision.

    Examples:
        >>> tone = np.sin(2 * np.pi * 1000 * np.arange(8000) / 8000)
        >>> frames = rb.layers.LogMel()(tone[None, :, None]).numpy()
        >>> frames.shape, int(frames[0, 0].argmax())
        ((1, 49, 24), 11)
    """

    padding = "valid"  # The rules for windows read it, as they do a convolution's.

    def __init__(
        self,
        sampling_rate: int = 8000,
        frame_length: int = 256,
        frame_step: int = 160,
        num_mel_bins: int = 24,
        **kwargs: Any,
    ) -> None:
        # Keras would round the samples to half precision.
        super().__init__(**kwargs | {"autocast": False})
        self.sampling_rate = _checks.integer("sampling_rate", sampling_rate)
        self.frame_length = _checks.integer("frame_length", frame_length)
        self.frame_step = _checks.integer("frame_step", frame_step)
        self.num_mel_bins = _checks.integer("num_mel_bins", num_mel_bins)
        self.supports_masking = True
        _mel_filters(self.sampling_rate, self.frame_length, self.num_mel_bins)  # to fail early

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        dtype = accumulation_dtype(self.compute_dtype)
        samples = tf.cast(self._checked(inputs), dtype)
        filters = _mel_filters(self.sampling_rate, self.frame_length, self.num_mel_bins)
        # Every format has convolutions, and not all have an FFT. In 8 bits, the rounding of a loud
        # frequency would drown the quiet ones.
        with tf.name_scope(UNQUANTIZED_SCOPE):
            dft = tf.constant(_windowed_dft(self.frame_length)[:, None], dtype)
            squares = tf.square(tf.nn.conv1d(samples, dft, self.frame_step, "VALID"))
            power = squares[..., : len(filters)] + squares[..., len(filters) :]
            sums = tf.nn.conv1d(power, tf.constant(filters[None], dtype), 1, "VALID")
        return tf.cast(tf.math.log(sums + _FLOOR), self.compute_dtype)

    def compute_mask(self, inputs: tf.Tensor, previous_mask: Mask) -> Mask:
        """Keep the frames that hold no masked sample. An `rb` model closes the gaps first."""
        if previous_mask is None:
            return None
        gaps = keras.ops.cast(keras.ops.logical_not(previous_mask), "float32")[..., None]
        has_gap = keras.ops.max_pool(
            gaps, self.frame_length, self.frame_step, data_format="channels_last"
        )
        return keras.ops.equal(has_gap[..., 0], 0)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        self._check_shape(input_shape)
        batch_size, samples, _ = input_shape
        frames = None if samples is None else (samples - self.frame_length) // self.frame_step + 1
        return batch_size, frames, self.num_mel_bins

    def get_config(self) -> dict[str, Any]:
        names = "sampling_rate", "frame_length", "frame_step", "num_mel_bins"
        return super().get_config() | {name: getattr(self, name) for name in names}

    def _checked(self, inputs: tf.Tensor) -> tf.Tensor:
        self._check_shape(inputs.shape)
        if inputs.dtype in (tf.float16, tf.bfloat16):
            raise ValueError(
                f"Expected samples in at least float32 for {_checks.describe(self)}, as rounding "
                f"drowns the quiet frequencies. Received {inputs.dtype.name}. Under mixed "
                "precision, give the layers before it `dtype='float32'`, and a subclassed model "
                "`autocast=False`."
            )
        if inputs.shape[1] is not None:
            return inputs
        has_frame = tf.shape(inputs)[1] >= self.frame_length
        message = f"Expected at least one frame of {self.frame_length} samples. Append silence."
        return with_assertion(has_frame, inputs, message, current_policy().portable)

    def _check_shape(self, shape: Shape) -> None:
        if len(shape) != 3 or shape[2] != 1:
            raise ValueError(
                f"Expected waveforms of shape (batch, samples, 1) for {_checks.describe(self)}. "
                f"Received shape {tuple(shape)}. Add a missing axis by `x[..., None]`, or mix "
                "several channels down to one."
            )
        if shape[1] is not None and shape[1] < self.frame_length:
            raise ValueError(
                f"Expected at least one frame of {self.frame_length} samples for "
                f"{_checks.describe(self)}. Received shape {tuple(shape)}. Append silence, or "
                "pass the chunks of a longer waveform to `rb.Stream`."
            )


def _dft_bins(frame_length: int) -> np.ndarray:
    """Return the DFT's bins between 0 Hz and half the sampling rate. No filter reads those two."""
    return np.arange(1, (frame_length + 1) // 2)


def _windowed_dft(frame_length: int) -> np.ndarray:
    """Return `(frame_length, 2 * DFT bins)`: the cosines and then the sines, times the window."""
    phase = 2 * np.pi * np.arange(frame_length)[:, None] / frame_length
    angles = phase * _dft_bins(frame_length)
    return (0.5 - 0.5 * np.cos(phase)) * np.hstack([np.cos(angles), np.sin(angles)])


def _mel_filters(sampling_rate: int, frame_length: int, num_mel_bins: int) -> np.ndarray:
    """Return the weight of each DFT bin in each filter, `(DFT bins, num_mel_bins)`."""
    hertz = _dft_bins(frame_length) * sampling_rate / frame_length
    # On this scale the filters peak at 1, 2, ..., and half the sampling rate comes next.
    position = np.log1p(hertz / 700) / np.log1p(sampling_rate / 2 / 700) * (num_mel_bins + 1)
    filters = np.maximum(0, 1 - abs(position[:, None] - np.arange(1, num_mel_bins + 1)))
    if empty := int((~filters.any(axis=0)).sum()):
        raise ValueError(
            f"Expected each mel bin to hold a frequency of the DFT. Received {num_mel_bins=}, of "
            f"which {empty} would be empty with {frame_length=} and {sampling_rate=}. Use fewer "
            "bins or longer frames."
        )
    return filters
