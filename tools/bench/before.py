"""--before: this checkout's steps and another's, side by side."""

import json
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

from bench.common import ROOT, Time, Times, options

SERVER = Path(__file__).with_name("step_server.py")
FEWEST_TURNS, MOST_TURNS = 2, 20
TURN_SHARE, TOTAL_SHARE = 0.1, 6  # of --seconds: one checkout's turn, and all the turns of both


class Checkout:
    """A process that runs one checkout's own steps. It starts when asked."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.process: Any = None

    def seconds(self, line: str, repeats: int) -> float:
        if self.process is None:
            words = [sys.executable, str(SERVER), str(self.root), options.device, options.precision]
            self.process = subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        print(json.dumps([line, repeats]), file=self.process.stdin, flush=True)
        answer = self.process.stdout.readline()
        if not answer:
            self.close()
            raise RuntimeError(f"the step of {self.root} failed")
        return float(answer)

    def close(self) -> None:
        if self.process is not None:
            self.process.terminate()
            self.process.wait()
            self.process = None


class SideBySide:
    def __init__(self) -> None:
        self.checkouts = {"ours": Checkout(ROOT), "before": Checkout(options.before)}

    def times(self, line: str) -> Times:
        """Each checkout's median over short turns, so that a change in the machine's load falls on both."""
        first = {name: checkout.seconds(line, 1) for name, checkout in self.checkouts.items()}
        repeats = max(1, round(TURN_SHARE * options.seconds / max(first.values())))
        affordable = int(TOTAL_SHARE * options.seconds / (repeats * sum(first.values())))
        turns = [first]
        while len(turns) < min(MOST_TURNS, max(FEWEST_TURNS, affordable)):
            turns.append({name: checkout.seconds(line, repeats) for name, checkout in self.checkouts.items()})
        return {name: Time(statistics.median(turn[name] for turn in turns)) for name in first}

    def close(self) -> None:
        for checkout in self.checkouts.values():
            checkout.close()
