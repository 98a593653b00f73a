"""A process that holds a compile until it is sent a line, and one that waits for it."""

from tests.processes import start

HOLDER = """
    def build():
        {before}
        print(flush=True)
        sys.stdin.readline()
        return binary("a")
    kc.Cache().get_or_compile(key("a"), build)
"""
WAITER = """
    from kernelcache.storage.local import compile_lock as locks, lock_file
    locks.ANNOUNCE_SECONDS = 1e6
    {before}
    locks.inform = lambda _: print(flush=True)
    assert kc.Cache().get_or_compile(key("a"), lambda: binary("a")).binary == binary("a")
    print(kc.stats().compiles)
"""


def started(code, before="pass"):
    process = start(code.format(before=before))
    process.stdout.readline()
    return process
