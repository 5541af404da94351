"""Views of a layer: objects with the same attributes, which can be set without touching it."""

from collections.abc import Callable
from types import MethodType

import keras


def view_of(layer: keras.Layer, **changes: object) -> keras.Layer:
    """Return a view with the given attributes changed. Its `call` is still the layer's."""
    view = object.__new__(type(layer))
    vars(view).update(vars(layer), **changes)
    return view


def rebound_view(layer: keras.Layer, **changes: object) -> keras.Layer:
    """Return a view whose `call` is bound to the view, and so sees the changes."""
    view = view_of(layer, **changes)
    call = getattr(layer.call, "__func__", type(layer).call)
    vars(view)["call"] = MethodType(call, view)
    return view


def unconnected_view(layer: keras.Layer) -> keras.Layer:
    """Return a view that can be called in a new graph without leaving a node on the layer."""
    return view_of(layer, _inbound_nodes=[], _outbound_nodes=[])


def mask_accepting_view(layer: keras.Layer) -> keras.Layer:
    """Return a view that takes masks without Keras's warning that it would drop them."""
    if isinstance(layer, keras.layers.Bidirectional):
        return rebound_view(
            layer,
            _supports_masking=True,
            forward_layer=mask_accepting_view(layer.forward_layer),
            backward_layer=mask_accepting_view(layer.backward_layer),
        )
    return layer if layer.supports_masking else view_of(layer, _supports_masking=True)


def view_as(layer: keras.Layer, base_class: type) -> keras.Layer:
    """Return an instance of a base class that has the very same dictionary of attributes."""
    view: keras.Layer = object.__new__(base_class)
    object.__setattr__(view, "__dict__", vars(layer))
    return view


def replace_inner_loop(copy: keras.layers.RNN, loop: Callable[..., object]) -> None:
    """Give the copy of a stock recurrent layer another loop, which samples its own dropout."""
    vars(copy).update(inner_loop=loop, _maybe_config_dropout_masks=lambda *_: None)
