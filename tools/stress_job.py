"""The job that stress_runs.py starts under `kernelcache run`. It prints a line for each thing that is checked."""

import itertools
import os
import random
import signal
import sys
import time

import kernelcache as kc

# It compiles so many at most, and then only waits for its signal.
COMPILES = 40
# A signal that `run` passes on too would come within this time.
SAVING_SECONDS = 0.6


def kernel(name):
    chance = random.Random(name)
    (size,) = chance.choices([200, 20_000, 300_000], [24, 7, 1])
    return kc.Key({"job's source": name}, "sm_90", "stress"), chance.randbytes(size)


def say(*words):
    os.write(1, f"{' '.join(map(str, words))}\n".encode())


def obtain(cache, name):
    key, binary = kernel(name)
    built = []
    entry = cache.get_or_compile(key, lambda: built.append(name) or binary)
    say("wrong" if entry.binary != binary else "compiled" if built else "hit", name)


def main(seed, ending, number):
    """`ending` is "returns", "exits" without Python's clean-up, "dies" of the signal, or "saves" when it comes."""
    chance, cache, caught = random.Random(seed), kc.Cache(), []
    if ending == "saves":
        signal.signal(number, lambda *_: caught.append(number))
    else:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    obtain(cache, f"common-{chance.randrange(50)}")
    for step in range(chance.randrange(10)) if ending in ("returns", "exits") else itertools.count():
        time.sleep(0.01)
        if caught:
            time.sleep(SAVING_SECONDS)
            say("caught", len(caught))
            return
        if step < COMPILES:
            obtain(cache, f"{seed}-{step}" if step % 2 else f"common-{chance.randrange(50)}")
    if ending == "exits":
        os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
