"""What a command tells its user: one-line errors, notes and progress. It imports no torch, so errors come at once."""

import functools
import io
import os
import sys
import time
from collections.abc import Callable, Sequence

Main = Callable[[Sequence[str] | None], None]

CLEAR_LINE = "\r\033[K"
REDRAW_SECONDS, REPEAT_SECONDS = 0.5, 10  # of the progress line: on a terminal, and in a log
LONG_SECONDS = 12 * 3600  # work with more than this left names a quicker way


class BadInput(Exception):
    """Something the user can put right. The message is one line that names the cause."""


def command(main: Main) -> Callable[..., None]:
    """Make `main` end with one line and exit status 1, not a traceback, on bad input or a failed read or write."""

    @functools.wraps(main)
    def guarded(argv: Sequence[str] | None = None) -> None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # a pipe on Windows has no Greek letters
        try:
            main(argv)
        except (BadInput, OSError) as error:
            sys.exit(f"error: {error}")
        except KeyboardInterrupt:
            sys.exit(130)

    return guarded


def some(names: Sequence[str], limit: int = 3) -> str:
    """The first few of `names`, for a one-line message."""
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(repr(name[:200]) for name in names[:limit]) + more


def is_speaker() -> bool:
    """Under torchrun, only rank 0 prints."""
    return os.environ.get("RANK", "0") == "0"


def say(line: str) -> None:
    """Print over the progress line."""
    if not is_speaker():
        return
    if sys.stderr.isatty():
        print(CLEAR_LINE, end="", file=sys.stderr, flush=True)
    print(line, flush=True)


def duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 1.5 * length:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds:.0f} s"


class Progress:
    """One line with the count, the speed and the time left: redrawn on a terminal, repeated now and then in a log."""

    def __init__(self, unit: str, done: int, total: int, quicker: str = "") -> None:
        self.unit, self.first, self.total, self.quicker = unit, done, total, quicker
        self.began = self.shown = time.monotonic()

    def show(self, done: int) -> None:
        now, terminal = time.monotonic(), sys.stderr.isatty()
        pause = REDRAW_SECONDS if terminal else REPEAT_SECONDS
        if now - self.shown < pause or done <= self.first or not is_speaker():
            return
        self.shown = now
        speed = (done - self.first) / (now - self.began)
        left = (self.total - done) / speed
        if self.quicker and left > LONG_SECONDS and now - self.began > REPEAT_SECONDS:
            say(f"At this speed the run will take {duration(left)}. {self.quicker}")
            self.quicker = ""
        rate = f"{speed:,.0f}" if speed >= 100 else f"{speed:.3g}"
        line = f"{self.unit} {done:,}/{self.total:,}  {rate} a second  {duration(left)} left"
        print(CLEAR_LINE + line if terminal else f"{line}\n", end="", file=sys.stderr, flush=True)
