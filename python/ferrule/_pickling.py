"""What a session is pickled as: its model and its options."""

import dataclasses
import os
from collections.abc import Callable, Sequence

from . import _options


def _identity(path: bytes) -> tuple[int, ...] | None:
    try:
        file = os.stat(path)
    except OSError:
        return None
    return file.st_dev, file.st_ino, file.st_size, file.st_mtime_ns, file.st_ctime_ns


@dataclasses.dataclass(frozen=True)
class Origin:
    """How a session was opened."""

    path: bytes | None  # absolute
    identity: tuple[int, ...] | None
    options: Sequence[tuple[bytes, bytes]]

    @classmethod
    def note(cls, path: bytes | None, options: Sequence[tuple[bytes, bytes]]) -> "Origin":
        if path is None:
            return cls(None, None, options)
        return cls(path if os.path.isabs(path) else os.path.join(os.getcwdb(), path), _identity(path), options)

    def unchanged_path(self) -> str | None:
        """The path, if it still names the file that was opened."""
        return os.fsdecode(self.path) if self.path is not None and _identity(self.path) == self.identity else None

    def model(self, save: Callable[[str], None]) -> str | bytes:
        """The path, while it still names the file that was opened; or else the bundle that `save` writes."""
        if path := self.unchanged_path():
            return path
        with open(os.memfd_create("ferrule"), "rb") as bundle:  # in memory, so that no weight reaches the disk
            save(f"/proc/self/fd/{bundle.fileno()}")
            return bundle.read()

    def portable_options(self) -> dict[str, str]:
        """Without the folders of vendors' wheels, which each machine finds for itself."""
        local = set(_options.to_pairs({}))
        return {os.fsdecode(name): os.fsdecode(value) for name, value in self.options if (name, value) not in local}
