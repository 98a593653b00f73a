"""The program of a job's watcher under KERNELCACHE_AUTO. It is no command: the job's first lookup starts it."""

import logging
import os
import socket
from collections import deque

from kernelcache.cli.formatting.run_summary import summary_lines, total_line
from kernelcache.events.report import RunReport
from kernelcache.support.log import printable, the_logger
from kernelcache.workflows.run.auto.watcher import watch

_MAX_WARNINGS = 20


class _Warnings(logging.Handler):
    """Keeps the last warnings for the summary, as this process has no stderr."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.lines: deque[str] = deque(maxlen=_MAX_WARNINGS)

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append(record.getMessage().removeprefix("kernelcache: "))


def main() -> None:
    """Watches the job whose socket is this process's standard input."""
    listener = socket.socket(fileno=os.dup(0))
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    the_logger().addHandler(warnings := _Warnings())

    def summary_of(report: RunReport) -> str:
        lines = [*warnings.lines, *summary_lines(report, in_full=False), printable(total_line(report))]
        # A CI system would take "##[" for a command of its own.
        return "".join(f"kernelcache: {line}\n".replace("##[", "## [") for line in lines)

    watch(listener, summary_of)
