"""The format versions of records, stores, bundles and remotes."""

FORMAT_VERSION = 2
# Those that are read, in the order in which they are looked for.
VERSIONS = (2, 1)
