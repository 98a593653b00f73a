"""The kinds of reason for a miss. A report's event has one as its `cause`."""

# The job used another build of the kernel before: of other inputs, by another version, or for another GPU.
CHANGED, VERSION, TARGET = "changed", "version", "target"
# The job has used nothing like it, or is not known to have run at all.
NEW, FIRST_RUN = "new", "first_run"
# Its entry was there once: a size limit took it, or a command did, or nothing tells what.
EVICTED, REMOVED, GONE = "evicted", "removed", "gone"
# A remote or a bundle could not be read, or its entry could not be used.
OUTAGE, REJECTED = "outage", "rejected"
# Its build was taken back with `kernelcache revoke`.
REVOKED = "revoked"
# Nothing can be stored.
NO_STORE = "no_store"
# It was not compiled.
NO_COMPILER, COMPILE_FAILED, UNFINISHED = NOT_COMPILED = ("no_compiler", "compile_failed", "unfinished")
UNKNOWN = "unknown"

# Why a lookup passed over an entry that is sound.
DOES_NOT_FIT = "it does not fit this process"
# What a strict miss has until its run has found the cause, and how its reason starts.
STRICT, STRICT_REASON = "strict", "strict mode forbids compiling it"
