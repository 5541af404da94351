"""Ready-made models. Each is an ordinary Keras model."""

from keras_rnnbook.models.encoder_decoder import EncoderDecoder
from keras_rnnbook.models.labelling import SequenceClassifier, SequenceTagger
from keras_rnnbook.sysid.ar import AR
from keras_rnnbook.sysid.diagnostics import Diagnosis, diagnose
from keras_rnnbook.sysid.narx import NARX
from keras_rnnbook.sysid.selection import select
from keras_rnnbook.sysid.state_space import StateSpace

__all__ = [
    "AR",
    "NARX",
    "Diagnosis",
    "EncoderDecoder",
    "SequenceClassifier",
    "SequenceTagger",
    "StateSpace",
    "diagnose",
    "select",
]
