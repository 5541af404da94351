"""What Keras's files and a SavedModel hold."""

import json
import os
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import h5py
import keras
from keras.src.utils.io_utils import ask_to_proceed_with_overwrite
from tensorflow.core.protobuf import meta_graph_pb2, saved_model_pb2


def confirm_overwrite(path: str | os.PathLike[str]) -> bool:
    """Ask the user, as Keras does, whether an existing file may be replaced."""
    return ask_to_proceed_with_overwrite(path)


def write_registered_name_to_h5(file: h5py.File, model: keras.Model) -> None:
    """Replace the bare class name in an `.h5` file, which could be taken for one of Keras's."""
    config = json.loads(file.attrs["model_config"])
    config["class_name"] = keras.saving.get_registered_name(type(model))
    file.attrs["model_config"] = json.dumps(config).encode()


def checkpoint_has_layer(path: str | os.PathLike[str], name: str) -> bool:
    """Return whether a checkpoint has a layer whose class, in snake case, begins with `name`."""
    path = Path(path)
    if not path.is_file():
        return False
    if path.suffix == ".json":  # the index of a sharded checkpoint
        return f"/{name}" in path.read_text()
    with ExitStack() as stack:
        source: Path | IO[bytes] = path
        if path.suffix == ".keras":
            archive = stack.enter_context(zipfile.ZipFile(path))
            source = archive.open("model.weights.h5")
        file = stack.enter_context(h5py.File(source))
        # The visit stops at the first result that is not None.
        return bool(file.visit(lambda key: True if f"/{name}" in key else None))


def saved_assets(folder: Path) -> list[str]:
    """Return the names of the asset files that a SavedModel lists."""
    return [asset.filename for asset in _read_meta_graph(folder).asset_file_def]


def saved_operations(folder: Path) -> Iterator[tuple[str, str, bool]]:
    """Yield the name and the type of each operation in a SavedModel, and whether it needs XLA."""
    for function in _read_meta_graph(folder).graph_def.library.function:
        for node in function.node_def:
            must_compile = node.attr.get("_XlaMustCompile")
            yield node.name, node.op, must_compile is not None and must_compile.b


def _read_meta_graph(folder: Path) -> meta_graph_pb2.MetaGraphDef:
    data = (folder / "saved_model.pb").read_bytes()
    return saved_model_pb2.SavedModel.FromString(data).meta_graphs[0]
