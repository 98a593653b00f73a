"""What a journal's writers and its reader agree on: the name of its file, and the kinds of its lines."""

FILE = "journal"
# The kinds of line that are counted: an event, a fault that was worked around, and a library's benchmark.
EVENT, ERROR, TIMED = COUNTED = ("event", "error", "timed")
# The profile of a GPU that the job uses.
GPU = "gpu"
# The start of a compile, an entry that was used, a store or a bundle that was searched, a folder of owed uploads.
STARTED, USED, FOLDER, BUNDLE, LEDGER = "started", "used", "folder", "bundle", "ledger"
# What stood in the way of a lookup that missed, and a span of time that went to one kind of work.
HINDERED, SPAN = "hindered", "span"
# A library with no working adapter. The start-up hook writes these, without importing kernelcache.
UNCOVERED = "uncovered"
# A verdict of `run --verify`, and an adapter's fault. Both decide a run's status.
COMPARED, FAILED = "compared", "failed"
# A process that has used the cache has begun to exit.
EXITING = "exiting"
