"""Replace output files atomically, so that a failed write leaves the previous file intact."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

from bayes_cnb._runtime.errors import InputError


def validate_output_path(path: str | Path) -> Path:
    """Return the resolved `path`, or raise if it cannot be a regular file."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise InputError(f"cannot write {path}: its directory does not exist. Create it first.")
    if target.exists() and not target.is_file():
        raise InputError(f"cannot write {path}: it is not a regular file. Give a file name.")
    return target


@contextmanager
def replace_atomically(path: str | Path) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` if the block does not raise."""
    target = validate_output_path(path)
    # In the target's directory, the rename is atomic and the file inherits the default ACL.
    temporary_path = target.with_name(f".bayes-cnb-{uuid4().hex}{target.suffix}")
    try:
        temporary_path.touch(0o600 if target.exists() else 0o666, exist_ok=False)
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temporary_path)
        temporary_path.replace(target)
    except OSError as error:
        raise type(error)(f"cannot write {path}: {error.strerror or error}.") from error
    finally:
        temporary_path.unlink(missing_ok=True)


def write_bytes(content: bytes, path: str | Path) -> None:
    """Replace the file at `path` with `content`, atomically."""
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)
