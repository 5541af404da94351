"""How Keras files a model's weights, and what a SavedModel holds."""

import json
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import h5py
import keras
from keras.src.utils.io_utils import ask_to_proceed_with_overwrite
from tensorflow.core.protobuf import saved_model_pb2

confirm_overwrite = ask_to_proceed_with_overwrite


def write_registered_name_to_h5(file: h5py.File, model: keras.Model) -> None:
    """An `.h5` file knows the model by its class's bare name, which may be one of Keras's."""
    config = json.loads(file.attrs["model_config"])
    config["class_name"] = keras.saving.get_registered_name(type(model))
    file.attrs["model_config"] = json.dumps(config).encode()


def checkpoint_has_layer(path: Any, name: str) -> bool:
    """Whether a checkpoint has a layer whose class, in snake case, begins with this name."""
    path = Path(path)
    if not path.is_file():
        return False
    if path.suffix == ".json":
        return f"/{name}" in path.read_text()
    with ExitStack() as stack:
        source: Any = path
        if path.suffix == ".keras":
            source = stack.enter_context(zipfile.ZipFile(path)).open("model.weights.h5")
        file = stack.enter_context(h5py.File(source))
        return bool(file.visit(lambda key: f"/{name}" in key or None))


def _saved(folder: Path) -> Any:
    saved = saved_model_pb2.SavedModel.FromString((folder / "saved_model.pb").read_bytes())
    return saved.meta_graphs[0]


def saved_assets(folder: Path) -> list[str]:
    return [asset.filename for asset in _saved(folder).asset_file_def]


def saved_operations(folder: Path) -> Iterator[tuple[str, str, bool]]:
    """For each operation in a SavedModel's functions: its name, its type, whether it needs XLA."""
    for body in _saved(folder).graph_def.library.function:
        for node in body.node_def:
            compiled = node.attr.get("_XlaMustCompile")
            yield node.name, node.op, compiled is not None and compiled.b
