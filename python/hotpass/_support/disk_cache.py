"""Compiled code on disk, shared by all of one user's processes.

An entry is one file: a checksum, then the data. It appears by a rename, so readers need no lock.
Trouble with the disk is never an error: a load misses, a store is dropped, and one warning says so.
"""

import contextlib
import hashlib
import importlib.metadata
import importlib.util
import os
import re
import secrets
import stat
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_DEFAULT_LIMIT_MIB = 1024
_BLOCK = 4096
_LARGEST_ENTRY = 1 << 30
_KIND = re.compile(r"[\w-]+", re.ASCII)
# The tail marks a write in progress, or one whose process died.
_ENTRY = re.compile(rf"({_KIND.pattern})\.[0-9a-f]{{64}}\.hotpass(\.[0-9a-f]+)?", re.ASCII)
# Its length is the number of blocks in use. Appending to it counts for all processes without a
# lock, so the folder is listed only when the count passes the limit.
_TALLY = "tally.hotpass"

_warned: dict[str, object] = {}


@dataclass(frozen=True)
class Entry:
    name: str
    kind: str
    blocks: int
    last_used_ns: int

    @property
    def size(self) -> int:
        """Bytes on disk."""
        return self.blocks * _BLOCK


def folder() -> Path:
    """Where entries are kept. It may not exist yet."""
    if chosen := os.environ.get("HOTPASS_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    base = os.environ.get("XDG_CACHE_HOME", "")
    return Path(base if os.path.isabs(base) else os.path.expanduser("~/.cache"), "hotpass")


def limit() -> int:
    """The most bytes that entries may take together."""
    text = os.environ.get("HOTPASS_CACHE_LIMIT_MIB") or str(_DEFAULT_LIMIT_MIB)
    if text.isdecimal():
        return int(text) << 20
    _warn_once(
        text, f"HOTPASS_CACHE_LIMIT_MIB={text} is not a whole number; using {_DEFAULT_LIMIT_MIB}"
    )
    return _DEFAULT_LIMIT_MIB << 20


def load(kind: str, key: str) -> bytes | None:
    """What this build of Hotpass stored under `key`, if it is still there and intact."""
    name = _name(kind, key)
    with _TroubleAsWarning(), _open_folder() as root:
        # Opening a pipe of that name would block, and a damaged length could exhaust memory.
        status = os.stat(name, dir_fd=root)
        if not stat.S_ISREG(status.st_mode) or status.st_size > _LARGEST_ENTRY:
            return None
        with open(os.open(name, os.O_RDONLY, dir_fd=root), "rb") as file:
            if not _is_private(file.fileno()):
                return None
            checksum, data = file.read(hashlib.sha256().digest_size), file.read()
        if checksum == _checksum(name, data):
            with contextlib.suppress(OSError):  # A read-only cache still serves.
                os.utime(name, dir_fd=root)
            return data
    return None


def store(kind: str, key: str, data: bytes) -> None:
    """Keeps `data` for later processes. `key` must cover everything that `data` depends on,
    except this build of Hotpass and the versions of torch and llvmlite."""
    name = _name(kind, key)
    content = _checksum(name, data) + data
    blocks, most_blocks = _blocks(len(content)), limit() // _BLOCK
    if blocks > most_blocks or len(content) > _LARGEST_ENTRY:
        return
    with _TroubleAsWarning():
        os.makedirs(folder(), mode=0o700, exist_ok=True)
        with _open_folder() as root:
            _write_atomically(root, name, content)
            with open(_create(root, _TALLY, os.O_APPEND), "ab", buffering=0) as tally:
                tally.write(bytes(blocks))
                in_use = tally.tell()
                # A tally that starts with this entry may have been lost: count again.
                if in_use > most_blocks or in_use == blocks:
                    tally.truncate(_evict(root, most_blocks, spare=name))


def entries() -> list[Entry]:
    """Everything in the cache, from any build. Raises OSError if the folder is unusable."""
    with contextlib.suppress(FileNotFoundError), _open_folder() as root:
        return _list(root)
    return []


def clear() -> list[Entry]:
    """Removes and returns all entries, and leaves other files. Raises OSError on failure."""
    with contextlib.suppress(FileNotFoundError), _open_folder() as root:
        found = _list(root)
        for name in [_TALLY, *(entry.name for entry in found)]:
            _remove(root, name)
        return found
    return []


def _identify_build() -> bytes:
    """Reads the code itself, because the version stays the same while Hotpass is worked on."""
    digest = hashlib.sha256()
    for package in ("hotpass", "torch", "llvmlite"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            digest.update(f"{package} {importlib.metadata.version(package)}\n".encode())
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    if (core := importlib.util.find_spec("hotpass._core")) and core.origin:
        files.append(Path(core.origin))
    for file in files:
        digest.update(file.read_bytes())
    return digest.digest()


# Taken on import, so that an upgrade under a running job cannot file old code under a new name.
_BUILD = _identify_build()


def _name(kind: str, key: str) -> str:
    if not _KIND.fullmatch(kind):
        raise ValueError(f"a cache kind is made of letters, digits, '_' and '-', not {kind!r}")
    digest = hashlib.sha256(_BUILD + key.encode(errors="surrogatepass"))
    return f"{kind}.{digest.hexdigest()}.hotpass"


def _checksum(name: str, data: bytes) -> bytes:
    return hashlib.sha256(name.encode() + data).digest()


def _blocks(size: int) -> int:
    return -(-size // _BLOCK)


def _is_private(descriptor: int) -> bool:
    status = os.fstat(descriptor)
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


@contextlib.contextmanager
def _open_folder() -> Iterator[int]:
    """Files are reached through this descriptor, so the folder checked is the folder used."""
    root = os.open(folder(), os.O_RDONLY | os.O_DIRECTORY)
    try:
        if not _is_private(root):
            raise PermissionError(
                "other users can write to it, and entries hold machine code; "
                "run `chmod go-w` on it, or set HOTPASS_CACHE_DIR to a folder that you own"
            )
        yield root
    finally:
        os.close(root)


def _create(root: int, name: str, flags: int) -> int:
    return os.open(name, os.O_WRONLY | os.O_CREAT | flags, 0o600, dir_fd=root)


def _remove(root: int, name: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(name, dir_fd=root)


def _write_atomically(root: int, name: str, content: bytes) -> None:
    draft = f"{name}.{secrets.token_hex(8)}"
    try:
        with open(_create(root, draft, os.O_EXCL), "wb") as file:
            file.write(content)
        os.replace(draft, name, src_dir_fd=root, dst_dir_fd=root)
    except BaseException:
        _remove(root, draft)
        raise


def _list(root: int) -> list[Entry]:
    found = []
    for name in os.listdir(root):
        if match := _ENTRY.fullmatch(name):
            with contextlib.suppress(FileNotFoundError):
                status = os.stat(name, dir_fd=root)
                found.append(Entry(name, match[1], _blocks(status.st_size), status.st_mtime_ns))
    return found


def _evict(root: int, most_blocks: int, spare: str) -> int:
    """Removes the entries unused for longest and returns the blocks left in use. It stops a
    quarter below the limit, so that many stores pass before the next listing."""
    found = sorted(_list(root), key=lambda entry: entry.last_used_ns)
    in_use = sum(entry.blocks for entry in found)
    for entry in found:
        if in_use <= most_blocks * 3 // 4:
            break
        if entry.name != spare:
            _remove(root, entry.name)
            in_use -= entry.blocks
    return in_use


class _TroubleAsWarning(contextlib.AbstractContextManager[None]):
    """Not a generator: one that swallows an error can leave the callers' frames in a reference
    cycle, and a step's tensors with them."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        # A file that is not found was never stored, or another process has just removed it.
        if isinstance(error, OSError) and not isinstance(error, FileNotFoundError):
            _warn_once(
                str(folder()),
                f"cannot use the cache in {folder()}, so later runs will compile again: "
                f"{error.strerror or error}",
            )
        return isinstance(error, OSError)


def _warn_once(subject: str, message: str) -> None:
    first = object()  # setdefault is atomic, so one of several threads wins.
    if _warned.setdefault(subject, first) is first:
        warnings.warn(f"hotpass: {message}", RuntimeWarning, stacklevel=2)
