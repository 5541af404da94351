"""Compares whatever the library derives from a model with the model's own `call`.

A causal model, a converted model, a mask rule, a cell and an exported file are all verified on
inputs from one generator, and judged by one comparison.

The package has two tiers. This module offers the lower one, which even the layers may use:

- `isolation` runs a user's code so that it leaves no trace.
- `inspection` says what a layer contains.
- `inputs` generates the test inputs.
- `comparison` decides whether two results agree.
- `overrides` finds out whether a user's `call` does more than the one that it overrides.

The upper tier needs `graph.step`, so its modules are imported by name:

- `chunks` runs a step function, or an exported file, over a sequence in uneven chunks.
- `verifier` has `verify(step, reference, cases)`.
"""

from keras_rnnbook.verification.comparison import (
    Perturbation,
    default_tolerance,
    is_finite,
    magnitude,
    outputs_agree,
    to_arrays,
)
from keras_rnnbook.verification.inputs import MISSING_VALUE_MARKERS, Case, InputGenerator
from keras_rnnbook.verification.inspection import contains_user_code, layers_of, state_variables
from keras_rnnbook.verification.isolation import run_isolated, sandbox
from keras_rnnbook.verification.overrides import adds_operations, override_changes_result
