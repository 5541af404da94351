"""The losses, the update step, and its place in `fit`."""

from keras_rnnbook.training.books import books_of
from keras_rnnbook.training.flow import gradient_flow
from keras_rnnbook.training.guard import Usual
from keras_rnnbook.training.losses import is_distance
from keras_rnnbook.training.model import Functional, Model, Sequential
from keras_rnnbook.training.objective import Objective
from keras_rnnbook.training.shapes import form_of, ignored_classes
from keras_rnnbook.training.targets import discarded_values, objective_of, read_targets
from keras_rnnbook.training.trainer import Trainer
from keras_rnnbook.training.update import Outcome, TrainState, UpdateStep, finite_carry
