"""Runs checks in new processes, where a hang or a crash costs only those checks."""

from __future__ import annotations

import functools
import multiprocessing
import os
import signal
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import torch

from wholebatch._cli.check.results import Result, attempted

PATIENCE = 300  # seconds

Check = Callable[[int, str], Iterable[Result]]  # given its process's number, and a folder that they share


def in_processes(name: str, count: int, check: Check, **environment: str) -> Iterator[Result]:
    """All give the same lines. Of each, it yields the worst."""
    with tempfile.TemporaryDirectory() as folder:
        spawn, added = multiprocessing.get_context("spawn"), environment.keys() - os.environ.keys()
        processes = [spawn.Process(target=_child, args=(name, check, index, folder)) for index in range(count)]
        try:
            os.environ.update({key: environment[key] for key in added})
            for process in processes:
                process.start()
            end = time.monotonic() + PATIENCE
            for process in processes:
                process.join(max(end - time.monotonic(), 0))
        finally:
            for key in added:
                del os.environ[key]
            for process in [process for process in processes if process.is_alive()]:
                process.kill()
                process.join()
        files = [Path(folder, str(index)) for index in range(count)]
        if not all(map(Path.exists, files)):
            yield Result("FAILED", name, "", note=f"its processes ended with codes {[p.exitcode for p in processes]}")
            return
        for rows in zip(*map(torch.load, files), strict=False):
            yield max((Result(*row) for row in rows), key=lambda result: result.status == "FAILED")


def _child(name: str, check: Check, index: int, folder: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent hears Ctrl-C, and ends this process
    os.dup2(2, 1)  # what gloo prints must not spoil --json
    warnings.simplefilter("ignore")
    torch.save(list(map(tuple, attempted(name, "", functools.partial(check, index, folder)))), Path(folder, str(index)))
