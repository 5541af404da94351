"""Ready-made models. Each is an ordinary Keras model."""

from keras_rnnbook.models.ar import AR
from keras_rnnbook.models.diagnostics import Diagnosis, diagnose
from keras_rnnbook.models.encoder_decoder import EncoderDecoder
from keras_rnnbook.models.labelling import SequenceClassifier, SequenceTagger
from keras_rnnbook.models.narx import NARX

__all__ = [
    "AR",
    "NARX",
    "Diagnosis",
    "EncoderDecoder",
    "SequenceClassifier",
    "SequenceTagger",
    "diagnose",
]
