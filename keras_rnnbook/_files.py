"""Files that appear whole or not at all, and the archive in which streams and learners rest."""

import ctypes
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from keras_rnnbook._types import Config

PathLike = str | os.PathLike[str]
FORMAT_VERSION = 1
_HEADER = "header"


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yields a draft to write, a file or a folder, which then takes the place of `path`."""
    target = Path(path).expanduser().resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=".rnnbook-", dir=target.parent))
    draft, old = scratch / f"draft{target.suffix}", scratch / "old"
    try:
        yield draft
        for file in filter(Path.is_file, [draft, *draft.rglob("*")]):
            with file.open("rb+") as written:
                os.fsync(written.fileno())
        # A rename cannot replace a folder that has contents.
        if draft.is_dir() and target.is_dir():
            if _exchange(draft, target):
                return
            target.rename(old)
        draft.replace(target)
    finally:
        if old.exists() and not target.exists():
            old.rename(target)
        shutil.rmtree(scratch, ignore_errors=True)


def _exchange(a: Path, b: Path) -> bool:
    """Swaps two paths in one step, where the system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    here, exchange = -100, 2  # AT_FDCWD, RENAME_EXCHANGE
    return rename is not None and rename(here, bytes(a), here, bytes(b), exchange) == 0


def save_archive(
    path: PathLike, kind: str, arrays: Mapping[str, np.ndarray], settings: Config
) -> None:
    """Writes an `.npz` file of plain arrays, with a JSON header that says what it is."""
    header = {"kind": f"keras-rnnbook {kind}", "version": FORMAT_VERSION, **settings}
    header["arrays"] = list(arrays)
    entries: Config = {_HEADER: json.dumps(header), **arrays}
    with replacing(path) as draft, draft.open("wb") as file:
        np.savez(file, **entries)


def load_archive(path: PathLike, kind: str, *required: str) -> tuple[dict[str, np.ndarray], Config]:
    expected = f"Expected '{path}' to be a saved keras-rnnbook {kind}"
    with Path(path).expanduser().open("rb") as file:
        try:
            with np.load(file, allow_pickle=False) as archive:
                arrays = dict(archive)
            header = json.loads(str(arrays.pop(_HEADER)))
            found, version = header["kind"], int(header["version"])
            required = (*required, *header.get("arrays", ()))
        except Exception as error:  # One wrong byte can raise almost anything in a zip reader.
            raise ValueError(f"{expected}, but it is damaged or of another kind.") from error
    if found != f"keras-rnnbook {kind}":
        raise ValueError(f"{expected}. Received a {found}.")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{expected} in format {FORMAT_VERSION} or older. Received format {version}. "
            "Upgrade keras-rnnbook to open it."
        )
    if missing := [name for name in required if name not in arrays and name not in header]:
        raise ValueError(f"{expected}, but it is damaged: it lacks {missing}.")
    return arrays, header


def section(arrays: Mapping[str, np.ndarray], prefix: str) -> dict[str, np.ndarray]:
    """The arrays stored as `<prefix>/<name>`, by name."""
    start = f"{prefix}/"
    return {key.removeprefix(start): x for key, x in arrays.items() if key.startswith(start)}
