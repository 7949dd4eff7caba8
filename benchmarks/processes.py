"""Runs a command as a whole process, and measures it.

A child's peak memory starts at its parent's, so the scripts that import this use the standard library alone.
"""

import os
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass

QDQTOOL = (sys.executable, "-m", "qdqtool")


class Failed(SystemExit):
    """Unless it is caught, it ends the script with the command's own output."""


@dataclass(frozen=True)
class Usage:
    seconds: float
    peak_gb: float
    stdout: str


def measure(*command: object, limit: float = threading.TIMEOUT_MAX) -> Usage:
    """It is killed after `limit` seconds."""
    words = list(map(str, command))
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        start = time.perf_counter()
        process = subprocess.Popen(words, stdout=stdout, stderr=stderr)
        (alarm := threading.Timer(limit, process.kill)).start()
        try:
            _, status, resources = os.wait4(process.pid, 0)
        finally:
            alarm.cancel()
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        stdout.seek(0)
        stderr.seek(0)
        if seconds >= limit:
            raise TimeoutError(f"{' '.join(words)} took over {limit:g} s")
        if process.returncode:
            raise Failed(f"{' '.join(words)} failed with status {process.returncode}:\n{stderr.read()[-3000:]}")
        unit = 1 if sys.platform == "darwin" else 1024
        return Usage(seconds, resources.ru_maxrss * unit / 1e9, stdout.read())


def print_table(headers: list[str], rows: list[list[object]]) -> None:
    for cells in (headers, ["---"] * len(headers), *rows):
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)
