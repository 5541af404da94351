"""Recognises a subclass that only sets a stock layer up, and so computes what that layer does."""

from inspect import isfunction

import keras

from keras_rnnbook import _checks, _compat

# A subclass may define these, as they take no part in a call on numbers.
_SETTING_UP = """
    __annotations__ __dict__ __doc__ __firstlineno__ __init__ __module__ __repr__
    __static_attributes__ __str__ __weakref__ build build_from_config compute_output_shape
    compute_output_spec from_config get_build_config get_config load_own_variables
    save_own_variables
"""


def stock_class(layer: object) -> type | None:
    """Return the class of Keras's that does all of a layer's computing, or None if none does."""
    classes = type(layer).__mro__
    stock = next((cls for cls in classes if _is_from_keras(cls)), None)
    if stock is None or stock is type(layer):
        return stock
    if not issubclass(stock, keras.Layer) or stock is keras.Layer or issubclass(stock, keras.Model):
        return None
    harmless = _SETTING_UP.split()
    for cls in set(classes) - set(stock.__mro__):
        for name, member in vars(cls).items():
            # A property with a setter may stand in for an attribute that the stock layer sets.
            is_settable = isinstance(member, property) and member.fset is not None
            if name not in harmless and (hasattr(stock, name) or is_settable):
                return None
    for name, member in vars(layer).items():
        replaces_method = name not in harmless and isfunction(getattr(stock, name, None))
        if replaces_method and _checks.is_user_defined(getattr(member, "__func__", member)):
            return None
    return stock


def as_stock(operation: keras.Operation) -> keras.Operation:
    """Return a view of such a subclass as its stock layer, and any other operation as it is."""
    stock = stock_class(operation)
    if stock is None or stock is type(operation) or hasattr(type(operation), "per_step"):
        return operation
    return _compat.view_as(operation, stock)


def _is_from_keras(cls: type) -> bool:
    return cls.__module__.partition(".")[0] == "keras"
