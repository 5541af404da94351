"""Tensor operations that know nothing of layers: masks, delay lines, noise and a scan."""

from keras_rnnbook.ops.buckets import *
from keras_rnnbook.ops.delays import *
from keras_rnnbook.ops.noise import *
from keras_rnnbook.ops.parallel_scan import *
from keras_rnnbook.ops.scan import *
from keras_rnnbook.ops.tensors import *
from keras_rnnbook.ops.weights import *
