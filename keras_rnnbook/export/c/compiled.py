"""Compiles a step function's C code, and runs it in this process."""

import ctypes
import hashlib
import importlib.util
import math
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from keras_rnnbook import _compat
from keras_rnnbook._types import Arrays
from keras_rnnbook.export.c.generator import c_type
from keras_rnnbook.export.c.library import Library, Status
from keras_rnnbook.export.report import MAX_CAUSE_LENGTH, ExportError
from keras_rnnbook.graph import Chunk
from keras_rnnbook.verification.chunks import ArrayState

FLAGS = ("-std=c99", "-O3", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=fast")
_LOADED: WeakValueDictionary[bytes, ctypes.CDLL] = WeakValueDictionary()  # by their code's hash
_DRIVER_FILE = "_driver.c"
_ENTRY = "rnnbook_run"
_DRIVER = """\
#include "{name}.c"

#ifdef _WIN32
__declspec(dllexport)
#endif
int {entry}(const char *before, char *after, int streams, int hops, char *outputs, {parameters}) {{
  for (ptrdiff_t stream = 0; stream < streams; ++stream) {{
    {prefix}_state *state = ({prefix}_state *)(after + stream * {state_size});
    memcpy(state, before + stream * {state_size}, {stored_size});
    for (ptrdiff_t i = stream * hops; i < (stream + 1) * hops; ++i) {{
      int status = {prefix}_step(state, {arguments});
      if (status) return status;
    }}
  }}
  return 0;
}}
"""

Buffer: TypeAlias = Any  # an array of `ctypes.c_char`, which is the cheapest to hand to C


class StatusError(ValueError):
    """The code has refused its input or its state."""

    def __init__(self, status: int) -> None:
        super().__init__(
            "Expected inputs that the model can read. Received a chunk on which its C code fails "
            f"with {Status(status).name}. Nothing has changed."
        )


def find_compiler() -> list[str]:
    """Return the command of a C compiler: Zig's if that is installed, or else the system's.

    Raises:
        ImportError: If there is neither.
    """
    if importlib.util.find_spec("ziglang"):
        return [sys.executable, "-m", "ziglang", "cc"]
    if shutil.which("cc"):
        return ["cc"]
    raise ImportError(
        "Expected a C compiler, and found neither the package `ziglang` nor `cc`. Install the "
        "extra `native` of keras-rnnbook, or run `pip install ziglang`."
    )


class CompiledStep:
    """A library that has been built and loaded. It holds no state, so threads may share it.

    A call leaves the state that it was given as it is, and returns a new one.

    Attributes:
        layout: That of the state.
        output_dtype: A record with the outputs of one hop, whose fields are `output_fields`.
    """

    def __init__(self, library: Library) -> None:
        self.layout = layout = library.layout
        self._input_dtypes = [x.dtype.as_numpy_dtype for x in library.inputs.values()]
        self._input_sizes = [x.dtype.size * math.prod(x.shape) for x in library.inputs.values()]
        outputs = [(x.dtype.as_numpy_dtype, tuple(x.shape)) for x in library.outputs.values()]
        self.output_dtype = np.dtype([("", *output) for output in outputs], align=True)
        self.output_fields = self.output_dtype.names or ()
        self._output_size = self.output_dtype.itemsize
        self._state_size = library.footprint.state
        names = layout.dtype.names or ()
        formats = [layout.dtype[name] for name in names]
        self._state_dtype = np.dtype(
            {"names": names, "formats": formats, "itemsize": self._state_size}
        )
        files = {f"{library.name}.h": library.header, f"{library.name}.c": library.source}
        self._library = _load(files | {_DRIVER_FILE: self._driver(library)})
        self._run = self._library[_ENTRY]

    def __call__(self, state: Buffer, hops: int, *inputs: bytes) -> tuple[Buffer, np.ndarray]:
        """Advance each stream of a state by some hops.

        Args:
            state: What `pack` or an earlier call has returned.
            hops: Their number.
            *inputs: For each input, its values for each stream and each hop.

        Returns:
            The next state, and the outputs as records, `(streams, hops)`.

        Raises:
            StatusError: If the code refuses an input.
        """
        streams = len(state) // self._state_size
        count = streams * hops
        for i, size in enumerate(self._input_sizes):  # A strict `zip` takes longer than a step.
            given = len(inputs[i])
            if given != count * size:  # The code would read past its end.
                raise TypeError(f"Expected {size} bytes for each hop. Received {given} in all.")
        after = type(state)()
        outputs: Buffer = (ctypes.c_char * (count * self._output_size))()
        if status := self._run(state, after, streams, hops, outputs, *inputs):
            raise StatusError(status)
        return after, np.ndarray((streams, hops), self.output_dtype, outputs)

    def pack(self, state: ArrayState, streams: int = 1) -> Buffer:
        """Return a state as the code holds it. Several streams lie along the leading axis."""
        buffer = (ctypes.c_char * (streams * self._state_size))()
        self.layout.pack(state, self.records(buffer))
        return buffer

    def records(self, state: Buffer) -> np.ndarray:
        """Return a view of a state, with one record of `layout` for each stream."""
        return np.frombuffer(state, self._state_dtype)

    def view(self, state: Buffer, name: str) -> np.ndarray:
        """Return a view of one tensor of a state."""
        x = self.records(state)[self.layout.members[name]]
        return x.reshape((-1, *x.shape[2:]) if x.ndim > 1 else ())

    def run(self, state: ArrayState, chunk: Chunk) -> tuple[ArrayState, Arrays]:
        """Run one hop of one stream on arrays, as the verifier does with any back end."""
        inputs = map(np.asarray, chunk.inputs, self._input_dtypes)
        after, outputs = self(self.pack(state), 1, *(x.tobytes() for x in inputs))
        by_output = [outputs[field][0, 0] for field in self.output_fields]
        return self.layout.unpack(self.records(after)), by_output

    def _driver(self, library: Library) -> str:
        parameters = []
        arguments = []
        for i, spec in enumerate(library.inputs.values()):
            parameters.append(f"const {c_type(np.dtype(self._input_dtypes[i]))} *input{i}")
            arguments.append(f"input{i} + i * {math.prod(spec.shape)}")
        for _, offset, *_ in (self.output_dtype.fields or {}).values():
            arguments.append(f"(void *)(outputs + i * {self._output_size} + {offset})")
        return _DRIVER.format(
            name=library.name,
            prefix=library.prefix,
            entry=_ENTRY,
            state_size=self._state_size,
            stored_size=self.layout.dtype.itemsize,
            parameters=", ".join(parameters),
            arguments=", ".join(arguments),
        )


def _load(files: Mapping[str, str]) -> ctypes.CDLL:
    """Return the library of some files. It is shared, and is unloaded when it is no longer used."""
    key = hashlib.sha256("".join(files.values()).encode()).digest()
    library = _LOADED.get(key)
    if library is None:
        # Windows cannot delete a library that is loaded.
        with tempfile.TemporaryDirectory(prefix="rnnbook-", ignore_cleanup_errors=True) as folder:
            library = _LOADED[key] = _compat.load_library(_compile(files, Path(folder)))
    return library


def _compile(files: Mapping[str, str], folder: Path) -> Path:
    """Build the driver and the files that it includes for this processor. Return the result."""
    for name, text in files.items():
        (folder / name).write_text(text)
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    flags = [*FLAGS, "-march=native" if is_x86 else "-mcpu=native", "-g0", "-shared", "-fPIC"]
    result = subprocess.run(
        [*find_compiler(), *flags, _DRIVER_FILE, "-o", "step.so", "-lm"],
        cwd=folder,
        # Zig would otherwise keep a copy of each model's weights in the user's home.
        env=os.environ | {"ZIG_LOCAL_CACHE_DIR": str(folder / "cache")},
        capture_output=True,
        text=True,
        errors="replace",
    )
    if result.returncode:
        raise ExportError(f"Compiling the C code failed: {result.stderr[:MAX_CAUSE_LENGTH]}")
    return folder / "step.so"
