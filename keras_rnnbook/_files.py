"""Files that appear whole or not at all, and the archive in which streams and learners rest."""

import ctypes
import io
import json
import math
import os
import re
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import numpy as np

from keras_rnnbook._types import Config

PathLike = str | os.PathLike[str]
FORMAT_VERSION = 3
_HEADER = "header"
# Our archives are stored plain. One that was compressed afterwards may inflate this far.
_INFLATION, _SLACK = 8, 2**24


def local_path(path: PathLike) -> Path:
    """`Path` folds a URL's two slashes into one, and would take its scheme for a folder."""
    if re.match(r"[A-Za-z][\w+.-]+:/", os.fspath(path)):
        raise ValueError(
            f"Expected a local path. Received the URL '{path}'. Use a local file, and copy it."
        )
    return Path(path).expanduser()


def check_not_directory(path: PathLike) -> None:
    if local_path(path).is_dir():
        raise ValueError(f"Expected `path` to name a file. Received the folder '{path}'.")


@contextmanager
def replace_atomically(path: PathLike) -> Iterator[Path]:
    """Yields a draft to write, a file or a folder, which then takes the place of `path`."""
    target = local_path(path).resolve()
    if target.exists() and not (target.is_file() or target.is_dir()):
        raise ValueError(f"Expected a file or a folder. Received the device or pipe '{path}'.")
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=".rnnbook-", dir=target.parent))
    draft, old = scratch / f"draft{target.suffix}", scratch / "old"
    try:
        yield draft
        for file in filter(Path.is_file, [draft, *draft.rglob("*")]):
            with file.open("rb+") as written:
                os.fsync(written.fileno())
        for new in [*draft.rglob("*"), draft]:
            _inherit_access(new, target / new.relative_to(draft))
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


def _inherit_access(new: Path, old: Path) -> None:
    if old.exists() and old.is_dir() == new.is_dir():
        status = old.stat()
        for owner in (status.st_uid, -1), (-1, status.st_gid):
            with suppress(AttributeError, OSError):  # Only some may give a file away.
                os.chown(new, *owner)
        shutil.copystat(old, new)
        os.utime(new)


def _exchange(a: Path, b: Path) -> bool:
    """Swaps two paths in one step, where the system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    here, exchange = -100, 2  # AT_FDCWD, RENAME_EXCHANGE
    return rename is not None and rename(here, bytes(a), here, bytes(b), exchange) == 0


def save_archive(
    path: PathLike, kind: str, arrays: Mapping[str, np.ndarray], settings: Config
) -> None:
    """Writes an `.npz` file of plain arrays, with a JSON header that says what it is."""
    check_not_directory(path)
    header = {"kind": f"keras-rnnbook {kind}", "version": FORMAT_VERSION, **settings}
    header["arrays"] = list(arrays)
    # NumPy would pickle strings, and forget that bfloat16 is more than two bytes.
    if dtypes := {name: x.dtype.name for name, x in arrays.items() if x.dtype.kind in "OV"}:
        header["dtypes"] = dtypes
    entries: Config = {_HEADER: json.dumps(header)} | {k: _plain(x) for k, x in arrays.items()}
    with replace_atomically(path) as draft, draft.open("wb") as file:
        np.savez(file, **entries)


def _plain(x: np.ndarray) -> np.ndarray:
    """Strings as UTF-8, each with a last byte that keeps NumPy from stripping zeros."""
    if x.dtype != object:
        return x
    texts = [(s.encode() if isinstance(s, str) else s) + b"." for s in x.flat]
    return np.array(texts, bytes).reshape(x.shape)


def _typed(x: np.ndarray, dtype: str) -> np.ndarray:
    if dtype != "object":
        return x.view(dtype)
    return np.array([s[:-1] for s in x.flat], object).reshape(x.shape)


def check_inflation(path: PathLike, what: str) -> None:
    """Refuses a zip file that claims to hold far more than its size."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            claimed, size = sum(x.file_size for x in archive.infolist()), os.path.getsize(path)
        if claimed > _INFLATION * size + _SLACK:
            raise ValueError(
                f"Expected {what} to be stored without compression, as it is saved. Its {size} "
                f"bytes would inflate to {claimed}. If you trust it, zip it again with `zip -0`."
            )


def check_checksums(file: PathLike | IO[bytes], what: str) -> None:
    """Reads each entry of a zip file to its end. Keras goes on when a checksum fails."""
    expected = f"Expected {what} to be as it was saved, but it is damaged"
    try:
        with zipfile.ZipFile(file) as archive:
            damaged = archive.testzip()
    except Exception as error:  # One wrong byte can raise almost anything in a zip reader.
        raise ValueError(f"{expected}. Use another copy.") from error
    if damaged is not None:
        raise ValueError(f"{expected}: '{damaged}' fails its checksum. Use another copy.")


def is_archive(path: PathLike) -> bool:
    """Whether `save_archive` wrote it, whatever its suffix."""
    return zipfile.is_zipfile(path) and zipfile.Path(path, f"{_HEADER}.npy").exists()


def load_archive(path: PathLike, kind: str, *required: str) -> tuple[dict[str, np.ndarray], Config]:
    """Reads the header first, and the arrays only if that is the right one."""
    expected, file = f"Expected '{path}' to be a saved keras-rnnbook {kind}", local_path(path)

    @contextmanager
    def opened() -> Iterator[zipfile.ZipFile]:
        with file.open("rb") as stream:
            try:
                with zipfile.ZipFile(stream) as archive:
                    yield archive
            except Exception as error:  # One wrong byte can raise almost anything in a zip reader.
                raise ValueError(f"{expected}, but it is damaged or of another kind.") from error

    with opened() as archive:
        header = json.loads(str(_array(archive, _HEADER, _SLACK)))
        found, version = header["kind"], int(header["version"])
        required = (*required, *header.get("arrays", ()))
    if found != f"keras-rnnbook {kind}":
        raise ValueError(f"{expected}. Received a {found}.")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{expected} in format {FORMAT_VERSION} or older. Received format {version}. "
            "Upgrade keras-rnnbook to open it."
        )
    check_inflation(file, f"'{path}'")
    with opened() as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist()]
        arrays = {name: _array(archive, name) for name in names if name != _HEADER}
        arrays |= {name: _typed(arrays[name], x) for name, x in header.get("dtypes", {}).items()}
    if missing := [name for name in required if name not in arrays and name not in header]:
        raise ValueError(f"{expected}, but it is damaged: it lacks {missing}.")
    return arrays, header


def _array(archive: zipfile.ZipFile, name: str, limit: float = math.inf) -> np.ndarray:
    entry = archive.getinfo(f"{name}.npy")
    if entry.file_size > limit:
        raise ValueError(f"'{name}' is too large.")
    with archive.open(entry) as stored:  # Only a read to the very end tests the checksum.
        stream = io.BytesIO(data := stored.read(entry.file_size))
    np.lib.format.read_magic(stream)
    shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
    # NumPy allocates the shape that an entry claims before it reads any of it.
    if math.prod(shape) * dtype.itemsize != len(data) - stream.tell():
        raise ValueError(f"'{name}' is not of the size that it claims.")
    stream.seek(0)
    return np.lib.format.read_array(stream, allow_pickle=False)


def arrays_under(arrays: Mapping[str, np.ndarray], prefix: str) -> dict[str, np.ndarray]:
    """The arrays stored as `<prefix>/<name>`, by name."""
    start = f"{prefix}/"
    return {key.removeprefix(start): x for key, x in arrays.items() if key.startswith(start)}
