"""Puts this library's recurrent layers in the place of stock ones.

`convert`, streams and exports all substitute here. They differ only in their copier: a deep one
gives the substitute copies of the stock layer's variables, and a shallow one the very same.
"""

from collections.abc import Callable
from functools import partial

import keras

from keras_rnnbook import _compat, verification
from keras_rnnbook.cells import Cell
from keras_rnnbook.layers.rnn import RNN
from keras_rnnbook.layers.stock import convert_stock_cell, convert_stock_layer, is_stock_recurrent


def substitute_stock_layer(
    layer: keras.Layer,
    copier: _compat.ShallowCopier,
    replace_cell: Callable[[keras.Layer], keras.Layer],
) -> keras.Layer | None:
    """Return a built counterpart of a stock recurrent layer or cell, or None if there is none.

    Args:
        layer: A built layer. It is not changed.
        copier: The counterpart holds `copier(variable)` for each of the layer's variables.
        replace_cell: Returns what stands for the cell of a `keras.layers.RNN`.
    """
    template: keras.Layer | None = convert_stock_layer(layer, replace_cell)
    if template is not None:
        template.build(_compat.built_shapes(layer)[0])
    else:
        template = None if isinstance(layer, Cell) else convert_stock_cell(layer)
        if template is None:
            return None
        features = _compat.built_shapes(layer)[0][-1]
        RNN(template).build((None, None, features))
    # Building has given the template new variables. A copy of it holds the wanted ones instead.
    for placeholder, variable in zip(_variables(template), _variables(layer), strict=True):
        copier.register(placeholder, copier(variable))
    return copier(template)


class StockSubstitutes:
    """Maps each stock recurrent layer to one of this library's, which shares its variables.

    Any other operation, and a stock layer that has no counterpart, maps to itself.
    """

    def __init__(self, copier: _compat.ShallowCopier | None = None) -> None:
        self._copier = copier or _compat.ShallowCopier()
        self._substitutes: dict[keras.Layer, keras.Layer] = {}

    def __call__(self, operation: keras.Operation) -> keras.Operation:
        if not (is_stock_recurrent(operation) and operation.built):
            return operation
        if operation not in self._substitutes:
            # Building draws initial weights, which must not move the user's random generators.
            self._substitutes[operation] = verification.run_isolated(
                partial(self._substitute, operation)
            )
        return self._substitutes[operation]

    def _substitute(self, layer: keras.Layer) -> keras.Layer:
        substitute = substitute_stock_layer(layer, self._copier, self._replace_cell)
        if substitute is None:
            return layer
        # Some versions of Keras drop the mask at their recurrent layers. The substitute must give
        # what the user's model gives.
        substitute.supports_masking = layer.supports_masking
        return substitute

    def _replace_cell(self, cell: keras.Layer) -> keras.Layer:
        substitute = substitute_stock_layer(cell, self._copier, self._replace_cell)
        return self._copier(cell) if substitute is None else substitute


def _variables(layer: keras.Layer) -> list[keras.Variable]:
    """Return the layer's weights, and then the variables in which it keeps a state."""
    # Keras keeps a state in each direction, and this library's wrapper keeps both itself.
    is_stock_wrapper = isinstance(layer, keras.layers.Bidirectional)
    holders = [layer.forward_layer, layer.backward_layer] if is_stock_wrapper else [layer]
    variables = list(layer.weights)
    for holder in holders:
        if getattr(holder, "stateful", False):
            variables += keras.tree.flatten(holder.states)
    return variables
