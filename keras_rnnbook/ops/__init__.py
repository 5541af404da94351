"""Tensor operations that know nothing of layers: masks, delay lines, noise and scans."""

from keras_rnnbook.ops.buckets import bucket_length, pad_to
from keras_rnnbook.ops.delays import DelayLine, Lags, longest_lag, parse_lags
from keras_rnnbook.ops.noise import (
    NoiseSamples,
    NoiseSource,
    apply_dropout,
    dropout_source,
    make_random_key,
    sample_noise,
)
from keras_rnnbook.ops.parallel_scan import linear_scan
from keras_rnnbook.ops.scan import join_time, scan, split_time, unrolled_scan, vectorized_map
from keras_rnnbook.ops.tensors import (
    accumulation_dtype,
    add_nested,
    densify_gradients,
    ensure_shapes_like,
    flatten,
    map_tensors,
    merge_leading_axes,
    partition,
    split_leading_axis,
    swap_batch_time,
    unflatten,
)
from keras_rnnbook.ops.weights import ProductFn, Weights, WeightSlice, affine
