"""The losses, the update step, and its place in `fit`."""

from keras_rnnbook.training.compilation import compile_state
from keras_rnnbook.training.flow import gradient_flow
from keras_rnnbook.training.guard import UpdateStats
from keras_rnnbook.training.losses import is_distance
from keras_rnnbook.training.model import Functional, Model, Sequential
from keras_rnnbook.training.objective import Objective
from keras_rnnbook.training.target_formats import ignored_classes, target_format
from keras_rnnbook.training.targets import build_objective, count_discarded_values, read_targets
from keras_rnnbook.training.trainer import Trainer
from keras_rnnbook.training.update import TrainState, UpdateResult, UpdateStep, keep_finite_carry
