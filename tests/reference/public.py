"""The public classes and functions, by their full names."""

import inspect

import keras_rnnbook as rb

MODULES = rb, rb.layers, rb.cells, rb.models, rb.ctc, rb.export, rb.testing
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in MODULES
    for name in module.__all__
    if not inspect.ismodule(getattr(module, name))
}
