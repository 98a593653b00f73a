"""CellProcess: the process in which one cell runs, and which cannot outlive whoever has started it."""

import base64
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress

from kernelcache.entries.revocations import revocations_in
from kernelcache.errors import KernelCacheError
from kernelcache.settings.folder import choose_folder
from kernelcache.settings.settings import read_settings
from kernelcache.storage.local import revoked
from kernelcache.support.blob import Blob
from kernelcache.support.limits import cause_of
from kernelcache.support.masking import masked, secrets_in
from kernelcache.workflows.prewarming.plans.building import build
from kernelcache.workflows.prewarming.plans.cells import FAILED, Order, Outcome, decoded, encoded
from kernelcache.workflows.prewarming.plans.checking import check
from kernelcache.workflows.prewarming.plans.guard import go_on_under_a_guard
from kernelcache.workflows.prewarming.plans.shortfalls import check_program
from kernelcache.workflows.prewarming.plans.signed import check_keys
from kernelcache.workflows.prewarming.plans.variables import environment_for
from kernelcache.workflows.run.scratch import scratch_folder
from kernelcache.workflows.run.supervising import processes

# The job's PYTHONPATH is for its command, and may not lead to this kernelcache.
_PROGRAM = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import main; main(sys.argv[1])"
_ORDER, _OUTCOME, _OUTPUT = "order", "outcome", "output"
_LINES_SHOWN, _BYTES_SHOWN = 20, 16_000


class CellProcess:
    """Runs a cell in a session of its own, with its output in a file. Call `close` once it has ended, or to end it."""

    def __init__(self, order: Order, inherited: Mapping[str, str] = os.environ) -> None:
        """Starts it. Raises OSError if it cannot."""
        self._started = time.monotonic()
        with ExitStack() as stack:
            self._scratch = scratch = stack.enter_context(scratch_folder())
            environment = environment_for(order, inherited, scratch)
            # These two name folders, and are no passwords.
            self._secrets = secrets_in(each for each in environment.items() if each[0] not in ("PWD", "OLDPWD"))
            with open(os.path.join(scratch, _ORDER), "wb") as file:
                # Secrets stay off the disk.
                file.write(encoded(order._replace(variables={}, cell=order.cell._replace(env={}))))
            with open(os.path.join(scratch, _OUTPUT), "ab") as output:
                self._process = subprocess.Popen(
                    [sys.executable, "-c", _PROGRAM, scratch, *map(os.path.abspath, sys.path)],
                    cwd=order.folder,
                    env=environment,
                    # Nothing is written to it. Its end tells the guard that this process is gone.
                    stdin=subprocess.PIPE,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
            self._cleanup = stack.pop_all()

    def outcome(self) -> Outcome | None:
        """Returns what has become of the cell, or None while it runs."""
        # It is not reaped yet, so that `close` can be sure of its id.
        if not (ended := os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)):
            return None
        try:
            with open(os.path.join(self._scratch, _OUTCOME), "rb") as file:
                outcome = decoded(file.read(), Outcome)
        except (OSError, ValueError):
            how = "exited with" if ended.si_code == os.CLD_EXITED else "was ended by signal"
            outcome = Outcome(FAILED, f"the process that ran it {how} {ended.si_status}")
        outcome.seconds, outcome.host = time.monotonic() - self._started, os.uname().nodename
        outcome.cause = masked(outcome.cause, known=self._secrets)
        outcome.left_out = [masked(line, known=self._secrets) for line in outcome.left_out]
        outcome.warnings = [masked(line, known=self._secrets) for line in outcome.warnings]
        outcome.output = self._end_of_output() if outcome.state == FAILED else ""
        return outcome

    def close(self) -> None:
        """Kills whatever is left of the cell, such as a child that its command has left behind."""
        with self._cleanup, self._process:
            processes.kill_tree(self._process.pid)
            processes.send(-self._process.pid, signal.SIGKILL)

    def _end_of_output(self) -> str:
        with suppress(OSError), open(os.path.join(self._scratch, _OUTPUT), "rb") as file:
            file.seek(max(os.fstat(file.fileno()).st_size - _BYTES_SHOWN, 0))
            text = masked(file.read().decode(errors="replace"), known=self._secrets)
            return "\n".join(text.splitlines()[-_LINES_SHOWN:])
        return ""


def not_started(error: OSError) -> Outcome:
    """Returns the outcome of a cell whose process could not be started."""
    return Outcome(FAILED, f"it could not be started: {cause_of(error)}")


def main(scratch: str) -> None:
    """Is the cell's process."""
    go_on_under_a_guard(scratch)
    with open(os.path.join(scratch, _ORDER), "rb") as file:
        order = decoded(file.read(), Order)
    folder = choose_folder(read_settings().directory)
    try:
        check_keys(read_settings().signing_key, order.signed_place, is_a_check=order.is_a_check)
        check_program(order.cell)
        if order.revocations:
            revoked.add(folder, revoked.HERE, revocations_in(Blob(base64.b64decode(order.revocations))))
        outcome = check(order) if order.is_a_check else build(order, scratch)
    except (KernelCacheError, OSError) as error:
        outcome = Outcome(FAILED, str(error))
    if folder.network:
        # The store has moved out of the scratch folder, to a local disk.
        shutil.rmtree(folder.path, ignore_errors=True)
    with open(os.path.join(scratch, _OUTCOME), "wb") as result:
        result.write(encoded(outcome))
