"""Names the cause when the process has run out of file descriptors, which most errors hide."""

import errno
import os
import resource


def cause_of(error: BaseException) -> str:
    """Says in a few words why a call failed."""
    return descriptor_shortage(error) or str(getattr(error, "strerror", None) or error) or type(error).__name__


def descriptor_shortage(error: BaseException) -> str:
    """Names the descriptor limit if that is why a call failed, and is otherwise empty."""
    if getattr(error, "errno", None) != errno.EMFILE and _has_spare_descriptors():
        return ""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return f"this process is at its limit of {limit} open file descriptors; close some, or raise `ulimit -n`"


def _has_spare_descriptors() -> bool:
    """SQLite and tempfile give no error number, so the only way to know is to try."""
    try:
        # A database with its log takes three.
        with open(os.devnull, "rb"), open(os.devnull, "rb"), open(os.devnull, "rb"):
            return True
    except OSError as error:
        return error.errno != errno.EMFILE
