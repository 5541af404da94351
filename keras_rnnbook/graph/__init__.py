"""A causal Keras model as a function that passes its state on, and the stream that runs it."""

from keras_rnnbook.graph.batch import Batch
from keras_rnnbook.graph.calls import (
    Graph,
    Signal,
    Signals,
    match_names,
    padding_value,
    unique_names,
    vocabulary_size,
)
from keras_rnnbook.graph.causal import CausalModel, ChunkResult
from keras_rnnbook.graph.operations import is_stock
from keras_rnnbook.graph.reading import read_array, with_feature_axis
from keras_rnnbook.graph.rules.base import LayerRule, NormalizationRule, StreamRule
from keras_rnnbook.graph.step import Chunk, Input, ModelStep, NamedState, StepFunction, StepRunner
from keras_rnnbook.graph.stream import Runner, Stream
from keras_rnnbook.graph.timing import Timing, steps_consumed
