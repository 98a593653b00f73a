"""A job that prints its id, and then each signal that it gets. It is a program, and imports nothing of ours."""

import os
import signal
import sys

numbers = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
if "--own-group" in sys.argv and os.getpgrp() != os.getpid():
    os.setpgid(0, 0)
os.write(1, b"%d\n" % os.getpid())
while True:
    os.write(1, b"%d\n" % signal.sigwaitinfo(numbers).si_signo)
