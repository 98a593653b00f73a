"""Names the person who runs this process."""

import os
import pwd

from kernelcache.support.units import encodable

_MAX_LENGTH = 100


def user_name() -> str:
    """Names the user as `getpass` does, but by the uid where that has no name, as in many containers."""
    if name := os.environ.get("LOGNAME", "").strip() or os.environ.get("USER", "").strip():
        return encodable(name[:_MAX_LENGTH])
    try:
        return encodable(pwd.getpwuid(os.getuid()).pw_name)
    except KeyError:
        return f"uid {os.getuid()}"


def user_at_host() -> str:
    """Names the user and this machine, as in ci@build-3."""
    return f"{user_name()}@{encodable(os.uname().nodename)}"
