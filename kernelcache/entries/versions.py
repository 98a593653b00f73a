"""The format versions of stored data."""

# Of all that is written.
FORMAT_VERSION = 2
# Of the records and bundles that are read.
VERSIONS = (2, 1)
# For each of those. A header is read into memory, so this bounds what one damaged or foreign file can claim.
MAX_HEADER_BYTES = {2: 256 << 20, 1: 1 << 30}
# The version in the names under which kernelcache 0.2 kept its records. A migration moves them from there.
OLD_LAYOUT = 1
