"""All that this library takes from the private parts of Keras and TensorFlow. Each has a test."""

from keras_rnnbook._compat.cells import *
from keras_rnnbook._compat.copies import *
from keras_rnnbook._compat.dispatch import *
from keras_rnnbook._compat.duplicates import *
from keras_rnnbook._compat.generators import *
from keras_rnnbook._compat.graphs import *
from keras_rnnbook._compat.holders import *
from keras_rnnbook._compat.jit import *
from keras_rnnbook._compat.kernels import *
from keras_rnnbook._compat.layers import *
from keras_rnnbook._compat.optimizers import *
from keras_rnnbook._compat.patches import *
from keras_rnnbook._compat.rewriting import *
from keras_rnnbook._compat.saving import *
from keras_rnnbook._compat.scopes import *
from keras_rnnbook._compat.settings import *
from keras_rnnbook._compat.tensorflow import *
from keras_rnnbook._compat.trainer import *
