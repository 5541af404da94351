import pytest
from reference import catalogue, networks

import keras_rnnbook as rb


def classes(layer):
    inner = networks.parts(layer) or ([layer.cell] if hasattr(layer, "cell") else [])
    return {type(layer)}.union(*map(classes, inner))


def public_classes(module):
    return {name for name in module.__all__ if isinstance(getattr(module, name), type)}


@pytest.mark.parametrize("name", sorted(set(rb.cells.__all__) - {"Cell"}))
def test_every_public_cell_is_enrolled(name):
    cell = getattr(rb.cells, name)
    assert cell in {type(make("float32")) for make in catalogue.CELLS.values()}
    assert any(cell in classes(make("float32")) for make in catalogue.LAYERS.values())


# MaskNaN has no state. It stands in front of the enrolled layers in the tests of saving.
# LogMel is not recurrent either, and has tests of its own.
@pytest.mark.parametrize("name", sorted(public_classes(rb.layers) - {"LogMel", "MaskNaN"}))
def test_every_public_layer_is_enrolled(name):
    assert getattr(rb.layers, name) in {type(make("float32")) for make in catalogue.LAYERS.values()}


@pytest.mark.parametrize("module", [rb.cells, rb.layers])
def test_every_class_of_the_package_is_listed_as_public(module):
    assert {k for k, v in vars(module).items() if isinstance(v, type)} == public_classes(module)
