"""The names that the service and its client agree on. cache_schema.md says what they mean."""

from kernelcache.entries.versions import FORMAT_VERSION

ENTRIES = f"/v{FORMAT_VERSION}/entries"
# On every answer of the service, with its format version. It tells a miss from another server's 404.
MARK = "kernelcache-format"
NO_SUCH_ENTRY = "there is no such entry"
# Below ENTRIES: where a job says which entries it has used. The service notes each in about 0.1 ms.
USED = "/used"
# Below ENTRIES: where a job asks what became of entries. Either request names at most so many.
REMOVED = "/removed"
MAX_USED_IDS = 2000
