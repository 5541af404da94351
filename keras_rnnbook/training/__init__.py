"""The losses, the update step, and their place in `fit`.

| Files | Job |
|---|---|
| `update`, `guard`, `optimizer`, `objective` | The update step, for `fit` and the learner alike |
| `targets`, `target_formats` | Reading and checking targets |
| `losses`, `sequence_losses`, `ctc`, `custom_loss` | Losses that leave out padding and gaps |
| `metrics`, `class_weights` | The same for metrics, and class weights for each time step |
| `error_rate` | `rb.ctc.ErrorRate` |
| `loss_properties`, `metric_properties` | Finding out over what a loss or a metric splits |
| `model`, `trainer`, `compilation`, `stateful` | `rb.Model` and `rb.Sequential` |
| `windowed_fit`, `slicing`, `replicas` | One batch of `fit`, window by window |
| `storing`, `settings`, `user_objects` | Files, pickles and clones |
| `flow` | `rb.gradient_flow` |
"""

from keras_rnnbook.training.compilation import compile_state
from keras_rnnbook.training.flow import gradient_flow
from keras_rnnbook.training.guard import UpdateStats, keep_finite_carry
from keras_rnnbook.training.model import Functional, Model, Sequential
from keras_rnnbook.training.objective import Objective
from keras_rnnbook.training.target_formats import ignored_classes, is_distance, target_format
from keras_rnnbook.training.targets import build_objective, read_targets
from keras_rnnbook.training.trainer import Trainer
from keras_rnnbook.training.update import TrainState, UpdateResult, UpdateStep
