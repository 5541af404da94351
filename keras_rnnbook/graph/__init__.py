"""A causal Keras model as a function that passes its state on, and the stream that runs it.

A model becomes a stream in these stages:

1. `flat_graph.py` reads it into a flat list of calls (`calls.py`). A subclass is traced first
   (`tracing.py`), and `inlining.py` decides which of a user's layers to take apart.
2. `rules/table.py` gives each call a streaming rule, or refuses it. The rule says what state the
   call has, how it runs on a chunk, and when its output steps fall (`timing.py`). A call
   that is in no table is judged by its TensorFlow operations (`analysis.py`, `axes/`), after the
   calls between which time is not on axis 1 have been joined into one (`folding.py`).
   `alignment.py` delays the branches that would reach a call too early, and finds the inputs'
   rates. `lengths.py` finds the lengths at which all branches fit.
3. `causal.py` joins the rules into a `CausalModel`, `(batch, state) -> (outputs, next state)`, and
   has them verified against the model's own `call` (`probe.py`). `causality.py` checks that no
   call reads the future through its inputs.
4. `step.py` wraps that as a `StepFunction`, which `stream.py` and the exporters run.

`reading.py` and `states.py` check what users pass in, and `pending.py` keeps what does not fill a
hop. Data then travels as a `Batch` (`batch.py`). `sequences.py` makes one of whole sequences.
`masking/` is how an `rb` model leaves out masked time steps, and `input_masking.py` brings those
masks to a stream. To generate text, `prompts.py` reads the prompt, and `sampling.py` runs the loop
of `decoding.py` with one of `selectors.py`.

To make one more layer stream, take the first of these that fits:

- A layer of your own that treats each time step alone needs nothing. If its operations do not show
  that, set `per_step = True` on its class.
- A layer of your own with a memory: subclass `Streamable` (`layers/streamable.py`), and write
  `stream_state` and `stream_call`. `MaskedMean` in `layers/masking.py` is a short example. Nothing
  in this folder changes.
- One of Keras's stock layers or operations: follow the steps at the top of `rules/table.py`.

The layer then also works in truncated BPTT, RTRL, the learner and streaming export.
"""

from keras_rnnbook.graph.batch import Batch
from keras_rnnbook.graph.calls import (
    Signal,
    Signals,
    match_names,
    padding_value,
    unique_names,
    vocabulary_size,
)
from keras_rnnbook.graph.causal import CausalModel, ChunkResult
from keras_rnnbook.graph.flat_graph import Graph
from keras_rnnbook.graph.operations import is_stock
from keras_rnnbook.graph.reading import read_array, with_feature_axis
from keras_rnnbook.graph.rules import LayerRule, NormalizationRule, StreamRule, TracedRule
from keras_rnnbook.graph.step import (
    Chunk,
    Input,
    ModelStep,
    NamedState,
    StepFunction,
    StepRunner,
    StepWrapper,
)
from keras_rnnbook.graph.stream import Stream
from keras_rnnbook.graph.timing import Timing, steps_consumed
