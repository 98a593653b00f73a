"""The places that hold records: the local store, bundles and remotes."""
