"""What the commands share: flags that check their values, presets, and one-line errors."""

import functools
import sys
from collections.abc import Callable, Sequence

Main = Callable[[Sequence[str] | None], None]


class BadInput(Exception):
    """Something the user can put right. The message is one line that names the cause."""


def command(main: Main) -> Callable[..., None]:
    """Make `main` end with one line and exit status 1, not a traceback, on bad input or a failed read or write."""

    @functools.wraps(main)
    def guarded(argv: Sequence[str] | None = None) -> None:
        try:
            main(argv)
        except (BadInput, OSError) as error:
            sys.exit(f"error: {error}")

    return guarded
