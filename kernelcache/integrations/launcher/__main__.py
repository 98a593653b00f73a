"""kernelcache-cc, as build tools are told to run it: by this file's path.

Where kernelcache cannot be imported, as in pip's isolated builds, it runs the compiler alone.
"""

import gc
import os
import sys

if __name__ == "__main__":
    sys.argv[0] = "kernelcache-cc"
    # As `main` does, but before the imports.
    gc.disable()
    try:
        from kernelcache.integrations.launcher.main import main
    except ImportError:
        words = sys.argv[4:] if sys.argv[1] == "--generated" else sys.argv[1:]
        os.execvp(words[0], words)
    main()
