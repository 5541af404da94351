"""A learner as a function of tensors that predicts and then learns, to be written to a file."""

from keras_rnnbook.export.learning.endpoint import is_learner, learning
from keras_rnnbook.export.learning.state import load_state
