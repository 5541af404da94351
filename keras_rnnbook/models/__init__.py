"""Ready-made models. Each is an ordinary Keras model."""

from keras_rnnbook.models.encoder_decoder import EncoderDecoder
from keras_rnnbook.models.labelling import SequenceClassifier, SequenceTagger

__all__ = ["EncoderDecoder", "SequenceClassifier", "SequenceTagger"]
