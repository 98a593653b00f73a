"""The names that the service and its client agree on. cache_schema.md says what they mean."""

# On every answer of the service, with the format version of its route. It tells a miss from another server's 404.
MARK = "kernelcache-format"
NO_SUCH_ENTRY = "there is no such entry"
# The header by which a client accepts padding before a large record, and the service announces it.
PADDING = "kernelcache-padding"
# No record starts with this byte.
PAD = b"\0"
# Below the entries' route: where a job says which entries it has used. The service notes each in about 0.1 ms.
USED = "/used"
MAX_USED_IDS = 2000


def entries_route(version: int) -> str:
    """Returns the path under which the service offers entries to clients of a format version."""
    return f"/v{version}/entries"
