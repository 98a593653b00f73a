"""A process that has imported torch, and runs each job in a fork of itself. Imports take most of a small job's time.

It has compiled nothing, and knows nothing of kernelcache. A job starts as usual and calls `hand_over`, and a fork goes
on with its arguments, environment and output. Forks share only a hash seed, and torch's precompiled header.
"""

import atexit
import gc
import importlib
import json
import os
import re
import runpy
import select
import signal
import socket
import sys
import tempfile
import traceback

# Its value is the path of the parent's socket.
VARIABLE = "FORK_OF_TORCH"
# The parent has these. Probing the instruction sets would take most of a small job's time.
ENVIRONMENT = {"TORCHINDUCTOR_VEC_ISA_OK": "0"}
# A job that has other values of these than the parent stays in its own process.
_READ_AT_THE_START = re.compile(r"TORCH|ATEN_|OMP_|PTXAS_|LD_|PYTHONHASHSEED")
_IMPORTED = ("torch._inductor.compile_fx", "torch.utils.cpp_extension", "sympy.tensor.tensor")
_SECONDS_FOR_A_JOB = 240


def hand_over():
    """Has a fork run this script, and exits as that does. It returns where a fork will not do."""
    if VARIABLE not in os.environ or "torch" in sys.modules:
        return
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(os.environ.pop(VARIABLE))
        socket.send_fds(connection, [b"."], [0, 1, 2])
        job = {"argv": sys.argv, "path": sys.path, "folder": os.getcwd(), "environment": dict(os.environ)}
        connection.sendall(json.dumps(job).encode() + b"\n")
        answer = connection.makefile().readline().strip()
    if answer != "refused":
        sys.exit(int(answer) if answer else "the fork has died")


def _serve(listener):
    """Returns a job's connection in each fork. The parent exits when its input is closed."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while listener in select.select([listener, sys.stdin], [], [])[0]:
        connection = listener.accept()[0]
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            signal.alarm(_SECONDS_FOR_A_JOB)
            listener.close()
            return connection
        connection.close()
    os._exit(0)


def _run(connection, first_variables):
    """Runs a job, and returns the answer to it."""
    streams = socket.recv_fds(connection, 1, 3)[1]
    job = json.loads(connection.makefile().readline())
    if _first_variables(job["environment"]) != first_variables:
        return "refused"
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(job["folder"])
    os.environ.clear()
    # Triton and tempfile have noted the parent's folders.
    os.environ.update(job["environment"], TRITON_HOME=job["environment"]["HOME"])
    sys.argv[:], sys.path[:], tempfile.tempdir = job["argv"], job["path"], None
    # That is how `kernelcache run` gets into a job.
    sys.modules.pop("sitecustomize", None)
    try:
        if importlib.util.find_spec("sitecustomize"):
            importlib.import_module("sitecustomize")
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as end:
        return int(bool(end.code))
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def _first_variables(environment):
    return {name: value for name, value in environment.items() if _READ_AT_THE_START.match(name)}


def _main():
    first_variables = _first_variables(os.environ)

    # The first to be registered runs last. Python's own end would take long to free torch.
    @atexit.register
    def answer():
        sys.stdout.flush()
        sys.stderr.flush()
        connection.sendall(f"{outcome}\n".encode())
        os._exit(0)

    gc.disable()
    for name in _IMPORTED:
        importlib.import_module(name)
    # Each library remembers this digest of its own files.
    sys.modules["torch._inductor.codecache"].torch_key()
    getattr(sys.modules["torch._inductor.codecache"], "triton_key", bool)()
    gc.freeze()
    connection = _serve(socket.socket(fileno=int(sys.argv[1])))
    outcome = _run(connection, first_variables)


if __name__ == "__main__":
    _main()
