"""The cache: bytes by key, in an SQLite file for each kind of thing. If it cannot be used, the work goes on without."""

import functools
import hashlib
import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fewlabels.reading.listing import warn

UNUSED_DAYS = 30  # after which a file of the cache is removed
UNFINISHED_DAYS = 1  # likewise, for what a killed process left
LOCK_SECONDS = 20  # to wait for another run's write
WRITE_SECONDS, WRITE_BYTES = 5, 32_000_000  # the most work that a kill can lose, and that waits in memory


def home() -> str:
    return os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "fewlabels")


def cache_dir() -> Path:
    """It shows what the photos show, so it is private."""
    path = Path(home())
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    return path


def name_for(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]


@functools.cache
def reported(folder: str) -> list[Exception]:
    """What has gone wrong with this cache, so that it is said once."""
    return []


def report_unusable(error: Exception) -> None:
    if not reported(home()):
        cause = getattr(error, "strerror", None) or error
        warn(f"running uncached: the cache {home()} cannot be used ({cause}); XDG_CACHE_HOME sets another place")
        reported(home()).append(error)


def prune() -> None:
    for path in cache_dir().rglob("*"):
        with suppress(OSError):  # another run was quicker, or on Windows has it open
            days = (time.time() - path.stat().st_mtime) / 86400
            if days > (UNFINISHED_DAYS if path.suffix == ".tmp" else UNUSED_DAYS):
                path.unlink()


class Store:
    """The entries of one `kind`, made in the way that `recipe` describes. Use it in a `with`, from one thread."""

    def __init__(self, kind: str, *recipe: object) -> None:
        self.path = Path(home(), f"{kind}-{name_for(*recipe)}.sqlite")
        self.database: sqlite3.Connection | None = None
        self.unwritten: dict[bytes, bytes] = {}
        self.unwritten_bytes, self.written = 0, time.monotonic()

    def __enter__(self) -> "Store":
        with self.or_uncached():
            cache_dir()
            self.database = sqlite3.connect(self.path, timeout=LOCK_SECONDS)
            self.database.execute("PRAGMA page_size = 16384")
            self.database.execute("CREATE TABLE IF NOT EXISTS entries (key BLOB PRIMARY KEY, value BLOB)")
            with suppress(OSError):  # a cache that can only be read still serves
                os.utime(self.path)
            prune()
        return self

    def __exit__(self, *_: object) -> None:
        self.write()
        self.close()

    def close(self) -> None:
        if self.database:
            self.database.close()
        self.database = None

    @contextmanager
    def or_uncached(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            report_unusable(error)
            self.close()
            if getattr(error, "sqlite_errorcode", None) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                with suppress(OSError):
                    self.path.unlink()  # so that the next run begins a sound one

    def select(self, what: str, key: object) -> tuple[bytes] | None:
        with self.or_uncached():
            if self.database:
                return self.database.execute(f"SELECT {what} FROM entries WHERE key = ?", [key]).fetchone()
        return None

    def __contains__(self, key: object) -> bool:
        return self.select("key", key) is not None

    def get(self, key: bytes) -> bytes | None:
        found = self.select("value", key)
        return found[0] if found else None

    def put(self, key: bytes, value: bytes) -> None:
        self.unwritten[key] = value
        self.unwritten_bytes += len(value)
        if self.unwritten_bytes > WRITE_BYTES or time.monotonic() - self.written > WRITE_SECONDS:
            self.write()

    def write(self) -> None:
        with self.or_uncached():
            if self.database and self.unwritten:
                with self.database:
                    self.database.executemany("INSERT OR REPLACE INTO entries VALUES (?, ?)", self.unwritten.items())
        self.unwritten, self.unwritten_bytes, self.written = {}, 0, time.monotonic()
