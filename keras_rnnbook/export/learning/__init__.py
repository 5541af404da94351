"""Exports a learner, as a step function that predicts and then learns.

The step is the one that runs in Python (`online/learning/step.py`). `step` wraps it for a file,
`file_state` gives its state the form that a client can keep, `lowering` replaces gradient
operations that ONNX lacks, and `reference` is what the file is verified against.
"""

from keras_rnnbook.export.learning.loading import load_state
from keras_rnnbook.export.learning.preparing import is_learner, prepare_learner
