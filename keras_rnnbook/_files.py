"""Files that appear whole or not at all, and the archives that hold streams and learners."""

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
_HEADER = "header"  # the archive's entry that holds JSON
_MAX_HEADER_BYTES = 2**24
# Archives are saved without compression. One that was compressed afterwards may inflate to this
# multiple of its size, plus the slack.
_MAX_INFLATION = 8
_INFLATION_SLACK_BYTES = 2**24
_URL_SCHEME = re.compile(r"[A-Za-z][\w+.-]+:/")  # One slash, as `Path` folds a URL's two into one.
_STRING_END = b"."  # It follows each stored string, or NumPy would strip trailing zero bytes.
# The arguments of Linux's `renameat2`.
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


def local_path(path: PathLike) -> Path:
    """Return the path with `~` expanded, or raise if it is a URL."""
    if _URL_SCHEME.match(os.fspath(path)):
        raise ValueError(
            f"Expected a local path. Received the URL '{path}'. Use a local file, and copy it."
        )
    return Path(path).expanduser()


def check_not_directory(path: PathLike) -> None:
    """Raise if the path names a folder."""
    if local_path(path).is_dir():
        raise ValueError(f"Expected `path` to name a file. Received the folder '{path}'.")


@contextmanager
def replace_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path. The file or folder written there then takes the place of `path`.

    It keeps the owner and the permissions of what it replaces. On an error nothing is replaced.
    """
    target = local_path(path).resolve()
    if target.exists() and not (target.is_file() or target.is_dir()):
        raise ValueError(f"Expected a file or a folder. Received the device or pipe '{path}'.")
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=".rnnbook-", dir=target.parent))
    draft = scratch / f"draft{target.suffix}"
    backup = scratch / "old"
    try:
        yield draft
        written = [*draft.rglob("*"), draft]
        for file in filter(Path.is_file, written):
            with file.open("rb+") as stream:
                os.fsync(stream.fileno())
        for new in written:
            _inherit_access(new, target / new.relative_to(draft))
        # A rename cannot replace a folder that has contents.
        if draft.is_dir() and target.is_dir():
            if _try_exchange(draft, target):
                return
            target.rename(backup)
        draft.replace(target)
    finally:
        if backup.exists() and not target.exists():
            backup.rename(target)
        shutil.rmtree(scratch, ignore_errors=True)


def _inherit_access(new: Path, old: Path) -> None:
    """Give a new file or folder the owner, group and permissions of the one that it replaces."""
    if not old.exists() or old.is_dir() != new.is_dir():
        return
    status = old.stat()
    unchanged = -1
    # Only some users may give a file away, and Windows has no `chown`.
    with suppress(AttributeError, OSError):
        os.chown(new, status.st_uid, unchanged)
    with suppress(AttributeError, OSError):
        os.chown(new, unchanged, status.st_gid)
    shutil.copystat(old, new)
    os.utime(new)  # `copystat` has copied the old time of modification too.


def _try_exchange(first: Path, second: Path) -> bool:
    """Swap two paths in one step, and return whether the system could."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    if rename is None:
        return False
    return rename(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0


def save_archive(
    path: PathLike, kind: str, arrays: Mapping[str, np.ndarray], settings: Config
) -> None:
    """Write an `.npz` file of plain arrays, with a JSON header that holds `kind` and `settings`."""
    check_not_directory(path)
    header = {"kind": f"keras-rnnbook {kind}", "version": FORMAT_VERSION, **settings}
    header["arrays"] = list(arrays)
    # NumPy would pickle strings, and would forget that bfloat16 is more than any two bytes.
    special_dtypes = {name: x.dtype.name for name, x in arrays.items() if x.dtype.kind in "OV"}
    if special_dtypes:
        header["dtypes"] = special_dtypes
    entries: Config = {_HEADER: json.dumps(header)}
    entries.update({name: _encode_strings(x) for name, x in arrays.items()})
    with replace_atomically(path) as draft, draft.open("wb") as file:
        np.savez(file, **entries)


def load_archive(path: PathLike, kind: str, *required: str) -> tuple[dict[str, np.ndarray], Config]:
    """Return the arrays and the header of an archive, or raise if it is not a whole one of `kind`.

    The arrays are read only if the header is right. `required` names the arrays and the header
    entries that must be there.
    """
    expected = f"Expected '{path}' to be a saved keras-rnnbook {kind}"
    file = local_path(path)
    with _open_zip(file, expected) as archive:
        header = json.loads(str(_read_array(archive, _HEADER, _MAX_HEADER_BYTES)))
        stored_kind = header["kind"]
        version = int(header["version"])
        required = (*required, *header.get("arrays", ()))
    if stored_kind != f"keras-rnnbook {kind}":
        raise ValueError(f"{expected}. Received a {stored_kind}.")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{expected} in format {FORMAT_VERSION} or older. Received format {version}. "
            "Upgrade keras-rnnbook to open it."
        )
    check_inflation(file, f"'{path}'")
    with _open_zip(file, expected) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist()]
        arrays = {name: _read_array(archive, name) for name in names if name != _HEADER}
        for name, dtype in header.get("dtypes", {}).items():
            arrays[name] = _restore_dtype(arrays[name], dtype)
    missing = [name for name in required if name not in arrays and name not in header]
    if missing:
        raise ValueError(f"{expected}, but it is damaged: it lacks {missing}.")
    return arrays, header


def is_archive(path: PathLike) -> bool:
    """Return whether `save_archive` wrote the file, whatever its suffix."""
    return zipfile.is_zipfile(path) and zipfile.Path(path, f"{_HEADER}.npy").exists()


def arrays_under(arrays: Mapping[str, np.ndarray], prefix: str) -> dict[str, np.ndarray]:
    """Return the arrays that are stored as `<prefix>/<name>`, by name."""
    start = f"{prefix}/"
    return {key.removeprefix(start): x for key, x in arrays.items() if key.startswith(start)}


def check_inflation(path: PathLike, what: str) -> None:
    """Raise if a zip file claims to hold far more than its size. The message calls it `what`."""
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        claimed = sum(entry.file_size for entry in archive.infolist())
    size = os.path.getsize(path)
    if claimed > _MAX_INFLATION * size + _INFLATION_SLACK_BYTES:
        raise ValueError(
            f"Expected {what} to be stored without compression, as it is saved. Its {size} "
            f"bytes would inflate to {claimed}. If you trust it, zip it again with `zip -0`."
        )


def check_checksums(file: PathLike | IO[bytes], what: str) -> None:
    """Raise if an entry of a zip file fails its checksum, which Keras would overlook."""
    expected = f"Expected {what} to be as it was saved, but it is damaged"
    try:
        with zipfile.ZipFile(file) as archive:
            damaged = archive.testzip()
    except Exception as error:  # One wrong byte can raise almost anything in a zip reader.
        raise ValueError(f"{expected}. Use another copy.") from error
    if damaged is not None:
        raise ValueError(f"{expected}: '{damaged}' fails its checksum. Use another copy.")


@contextmanager
def _open_zip(file: Path, expected: str) -> Iterator[zipfile.ZipFile]:
    """Open a zip file, and report any error in reading its contents as damage."""
    with file.open("rb") as stream:
        try:
            with zipfile.ZipFile(stream) as archive:
                yield archive
        except Exception as error:  # One wrong byte can raise almost anything in a zip reader.
            raise ValueError(f"{expected}, but it is damaged or of another kind.") from error


def _read_array(archive: zipfile.ZipFile, name: str, max_bytes: float = math.inf) -> np.ndarray:
    entry = archive.getinfo(f"{name}.npy")
    if entry.file_size > max_bytes:
        raise ValueError(f"'{name}' is too large.")
    with archive.open(entry) as stored:
        data = stored.read(entry.file_size)  # Only a read to the very end tests the checksum.
    stream = io.BytesIO(data)
    np.lib.format.read_magic(stream)
    shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
    # NumPy allocates the shape that an entry claims before it reads any of it.
    if math.prod(shape) * dtype.itemsize != len(data) - stream.tell():
        raise ValueError(f"'{name}' is not of the size that it claims.")
    stream.seek(0)
    return np.lib.format.read_array(stream, allow_pickle=False)


def _encode_strings(array: np.ndarray) -> np.ndarray:
    """Return an array of Python strings as one of UTF-8 bytes, and any other array as it is."""
    if array.dtype != object:
        return array
    encoded = [text.encode() if isinstance(text, str) else text for text in array.flat]
    return np.array([text + _STRING_END for text in encoded], bytes).reshape(array.shape)


def _restore_dtype(array: np.ndarray, dtype: str) -> np.ndarray:
    if dtype != "object":
        return array.view(dtype)
    texts = [text[: -len(_STRING_END)] for text in array.flat]
    return np.array(texts, object).reshape(array.shape)
