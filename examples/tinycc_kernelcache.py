"""An adapter for a library whose `build(source, output, level=2)` compiles C. See docs/adapters.md."""

import os
import subprocess
from pathlib import Path

import kernelcache as kc


def install(tinycc):
    adapter = kc.Adapter("tinycc")
    compiler = subprocess.check_output(["gcc", "--version"], text=True).splitlines()[0]

    def build(original, source, output, level=2):
        def key():
            if any(word in source for word in ("#", "%:", "??", "\\", "__", "asm")):
                raise kc.Uncacheable("it may read a file or the clock, which are not in the key")
            parts = {"source": source, "level": str(level), "tinycc": tinycc.__version__}
            return kc.Key(parts, target=os.uname().machine, toolchain=compiler)

        return adapter.run(
            os.path.basename(output),
            key=key,
            build=lambda: original(source, output, level),
            save=lambda result: Path(output),
            load=lambda entry: entry.write_to(output),
        )

    adapter.wrap((tinycc, "build", build))
