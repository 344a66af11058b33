"""Write a file whole or not at all."""

import os
import secrets
from pathlib import Path

from heldout.errors import HeldoutError


def write_through(temporary: Path, path: Path, content: bytes | memoryview) -> None:
    """Write a new file at ``temporary``, and rename it to ``path`` once it is on the disk."""
    try:
        with temporary.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def replace_file(path: str | os.PathLike[str], content: bytes | memoryview) -> Path:
    target = Path(path).expanduser()
    real = Path(os.path.realpath(target))
    temporary = real.with_name(f".{real.name[:100]}.{secrets.token_hex(6)}.tmp")
    try:
        real.parent.mkdir(parents=True, exist_ok=True)
        write_through(temporary, real, content)
    except OSError as error:
        raise HeldoutError(
            f"Could not write {path}: {error.strerror or error}. Any earlier file is unchanged.\n"
            "Free some space or choose a folder you can write to."
        ) from error
    return target
