"""Runs kernelcache's start-up code without importing kernelcache. It is installed beside kernelcache.pth.

An editable install has a copy of this file, so all that may change belongs in kernelcache/integrations/early.
"""

import sys

try:
    _specs = (finder.find_spec("kernelcache", None) for finder in sys.meta_path if hasattr(finder, "find_spec"))
    # This makes the module a package with the same files.
    __path__ = list(next(filter(None, _specs)).submodule_search_locations or ())
    __import__(f"{__name__}.integrations.early.starting", fromlist=["start"]).start()
except Exception as error:
    if sys.stderr:
        sys.stderr.write(f"kernelcache: it is off in {sys.executable}, as it does not load: {error!r}\n")
