"""The checks that a model's layers can be trained window by window."""

import keras

from keras_rnnbook import _checks, _compat
from keras_rnnbook.cells import Cell
from keras_rnnbook.cells.keras_adapter import KerasCellAdapter
from keras_rnnbook.graph import LayerRule, NormalizationRule, StreamRule, TracedRule
from keras_rnnbook.graph.calls import Substitution
from keras_rnnbook.layers.recurrent import Recurrent, get_recurrence

# These are sums over single values, so they split over time.
_ELEMENTWISE_PENALTIES = (keras.regularizers.L1, keras.regularizers.L2, keras.regularizers.L1L2)


def rule_cells(rule: StreamRule) -> list[tuple[Cell, int]]:
    """Return the cells that a call runs, each with the width of its input."""
    if isinstance(rule, LayerRule) and isinstance(rule.layer, Recurrent):
        return get_recurrence(rule.layer).get_cells(rule.width)
    return []


def weights_read(rule: StreamRule, trainable: list[keras.Variable]) -> set[int]:
    """Return the ids of the weights that a call reads: its own, and any of `trainable` beside."""
    borrowed = set(map(id, rule.borrowed)) if isinstance(rule, TracedRule) else set()
    own = getattr(rule.operation, "weights", [])
    return {*map(id, own), *(id(weight) for weight in trainable if id(weight.value) in borrowed)}


def check_activity_regularizers(
    model: keras.Model, rules: list[StreamRule], purpose: str, substitution: Substitution | None
) -> None:
    """Refuse an activity regulariser that mixes time steps, or whose layer is inside another."""
    # A view of a subclass as its stock layer has the subclass's dictionary of attributes.
    called = {id(vars(rule.operation)) for rule in rules}
    for layer in _compat.sublayers(model, include_self=True):
        regularizer = layer.activity_regularizer
        is_called = id(vars(substitution(layer) if substitution else layer)) in called
        if regularizer and (type(regularizer) not in _ELEMENTWISE_PENALTIES or not is_called):
            fault = "has an activity regularizer that does not split"
            advice = "Use L1 or L2, on a layer that is not inside a wrapper or a cell"
            raise _refusal(purpose, layer, fault, advice)


def check_replayable(rule: StreamRule, purpose: str) -> None:
    """Refuse a call that in training mixes time steps, or gives a new result each time it runs."""
    for cell, _ in rule_cells(rule):
        if isinstance(cell, KerasCellAdapter) and cell.differs_in_training:
            fault = "does other work in training, such as dropout"
            advice = "Write it as an `rb.cells.Cell`, which takes `dropout`"
            raise _refusal(purpose, cell.cell, fault, advice)

    for layer in _compat.sublayers(rule.operation, include_self=True):
        if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable:
            advice = "Use LayerNormalization, or freeze it with `trainable=False`"
            if isinstance(rule, NormalizationRule):
                advice += "; or use `fit` with `rb.BPTT(truncate=k)`"
            raise _refusal(purpose, layer, "takes statistics over all steps in training", advice)
        if _samples_noise(layer) and not _takes_noise_from_batch(rule, layer):
            fault = "draws noise that cannot be replayed"
            raise _refusal(purpose, layer, fault, "Use a separate Dropout")

    if isinstance(rule, TracedRule):
        for inner_rule in rule.inner_rules:
            check_replayable(inner_rule, purpose)
        reason = rule.find_fault_in_training()
        if reason:
            fault = f"looks across steps in training mode, or is not known not to: {reason}"
            raise _refusal(purpose, rule.operation, fault, "Treat each time step alone there too")


def _samples_noise(layer: keras.Layer) -> bool:
    """Return whether the layer itself holds a random generator, and has not turned it off."""
    if not (getattr(layer, "dropout", True) or getattr(layer, "recurrent_dropout", True)):
        return False
    of_children = map(_generator_ids, _compat.children(layer))
    return bool(_generator_ids(layer).difference(*of_children))


def _takes_noise_from_batch(rule: StreamRule, layer: keras.Layer) -> bool:
    """Return whether the rule replaces this layer's noise by samples that were made beforehand."""
    if isinstance(rule, LayerRule) and not isinstance(layer, Cell | Recurrent):
        return False
    return bool(rule.noises)


def _generator_ids(layer: keras.Layer) -> set[int]:
    """Return the ids of the variables that are not weights, which are generators' states."""
    return set(map(id, layer.variables)) - set(map(id, layer.weights))


def _refusal(purpose: str, layer: keras.Layer, fault: str, advice: str) -> ValueError:
    return ValueError(
        f"{purpose} works through a sequence window by window, but {_checks.describe(layer)} "
        f"{fault}. {advice}; or train by untruncated BPTT."
    )
