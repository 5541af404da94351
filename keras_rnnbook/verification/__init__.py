"""Compares whatever the library derives from a model with the model's own `call`."""

from keras_rnnbook.verification.isolation import *
