"""Compile Numba kernels and cache them on disk, keyed by a hash of the package's source."""

import hashlib
import inspect
import pickle
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import numba
import numpy as np
from numba.core import event
from numba.extending import is_jitted

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_JIT_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"contract", "reassoc"}}

inline_kernel: Any = numba.njit(inline="always", **_JIT_OPTIONS)  # type: ignore[call-overload]


def readonly_array(dtype: str, ndim: int = 1) -> numba.types.Array:
    """Return the Numba type of a C-contiguous array that a kernel does not modify."""
    return writable_array(dtype, ndim).copy(readonly=True)


def writable_array(dtype: str, ndim: int = 1) -> numba.types.Array:
    """Return the Numba type of a C-contiguous array that a kernel may modify."""
    return numba.types.Array(getattr(numba, dtype), ndim, "C")


# The annotations of kernel parameters. A kernel may modify only an `Output` array.
Vector = Annotated[np.ndarray, readonly_array("float64")]
Matrix = Annotated[np.ndarray, readonly_array("float64", 2)]
StridedMatrix = Annotated[np.ndarray, readonly_array("float64", 2).copy(layout="A")]
Tensor = Annotated[np.ndarray, readonly_array("float64", 3)]
Float32Matrix = Annotated[np.ndarray, readonly_array("float32", 2)]
Indices = Annotated[np.ndarray, readonly_array("uint16")]
Codes = Annotated[np.ndarray, readonly_array("uint16", 2)]  # features by rows
Integers = Annotated[np.ndarray, readonly_array("int64")]
IntegerMatrix = Annotated[np.ndarray, readonly_array("int64", 2)]
Hashes = Annotated[np.ndarray, readonly_array("uint64")]
Mask = Annotated[np.ndarray, readonly_array("boolean")]
OutputVector = Annotated[np.ndarray, writable_array("float64")]
OutputMatrix = Annotated[np.ndarray, writable_array("float64", 2)]
OutputTensor = Annotated[np.ndarray, writable_array("float64", 3)]
OutputFloat32Matrix = Annotated[np.ndarray, writable_array("float32", 2)]
OutputIndices = Annotated[np.ndarray, writable_array("uint16")]


def compile_kernel(function: Callable[..., Any], use_float64: bool = False) -> Any:
    """Compile `function` now, for the types in its annotations and for no other signature.

    With `use_float64`, the arrays that are annotated as float32 are float64 instead.
    """
    argument_types = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.annotation in (bool, int, float):
            argument_type = numba.typeof(parameter.annotation())
        else:
            [argument_type] = parameter.annotation.__metadata__
            if use_float64 and argument_type.dtype == numba.float32:
                argument_type = argument_type.copy(dtype=numba.float64)
        argument_types.append(argument_type)

    # Numba names a cache file after `__qualname__`, and invalidates it only when the function's
    # own file changes. The hash also covers inlined functions and imported constants.
    function.__qualname__ = f"{function.__name__}_{compute_source_hash()}"
    kernel = numba.njit(**_JIT_OPTIONS)(function)  # type: ignore[call-overload]
    if is_jitted(kernel):  # false under NUMBA_DISABLE_JIT
        _load_or_compile(kernel, tuple(argument_types))
    return kernel


@cache
def compute_source_hash() -> str:
    """Return a hash of the package's Python source files."""
    digest = hashlib.sha256()
    for path in sorted(_PACKAGE_DIRECTORY.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def _load_or_compile(kernel: Any, argument_types: tuple[Any, ...]) -> None:
    """Load the signature from the disk cache, or compile it if the entry is absent or truncated."""
    try:
        kernel.enable_caching()
    except RuntimeError:
        _print_once("no cache directory is writable; set NUMBA_CACHE_DIR to cache the kernels")
    with event.install_listener("numba:compile", _CompilationListener()):
        try:
            kernel.compile(argument_types)
        except pickle.UnpicklingError, EOFError:
            kernel.recompile()  # clears the cache index
            kernel.compile(argument_types)
    kernel.disable_compile()


class _CompilationListener(event.Listener):
    """Print a notice on the first cache miss."""

    def on_start(self, event: event.Event) -> None:
        _print_once("compiling the kernels for this machine; later runs skip this step")

    def on_end(self, event: event.Event) -> None:
        pass


@cache
def _print_once(message: str) -> None:
    print(f"bayes-cnb: {message}", file=sys.stderr, flush=True)
