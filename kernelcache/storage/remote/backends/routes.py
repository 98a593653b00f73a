"""The names that the service and its client agree on. cache_schema.md says what they mean."""

from kernelcache.entries.versions import FORMAT_VERSION

ENTRIES = f"/v{FORMAT_VERSION}/entries"
# On every answer of the service, with its format version. It tells a miss from another server's 404.
MARK = "kernelcache-format"
# On its answers while a fleet is using it, whose requests may then have to queue.
CROWDED = "kernelcache-crowded"
NO_SUCH_ENTRY = "there is no such entry"
# Below ENTRIES: where a job says which entries it has used, asks what became of some, and fetches many at once.
USED, REMOVED, BATCH = "/used", "/removed", "/batch"
# Each of those requests names at most so many.
MAX_USED_IDS = 2000
# A longer record is left out of a batch, so that it holds up no other.
MAX_BATCHED_BYTES = 512 << 10
