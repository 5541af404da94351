"""A causal Keras model as a function that passes its state on, and the stream that runs it."""

from keras_rnnbook.graph.batch import Batch
from keras_rnnbook.graph.calls import (
    Graph,
    Signal,
    Signals,
    arrange,
    names_of,
    padding_value,
    vocabulary,
)
from keras_rnnbook.graph.causal import CausalModel, Computed
from keras_rnnbook.graph.per_step import is_stock
from keras_rnnbook.graph.reading import conform, with_feature_axis
from keras_rnnbook.graph.rules import LayerRule, NormalizationRule, Rule
from keras_rnnbook.graph.step import Chunk, Input, ModelStep, NamedState, StepFunction, StepRunner
from keras_rnnbook.graph.stream import Runner, Stream
from keras_rnnbook.graph.timing import Timing, steps_consumed
