"""The back ends of a remote. Each module has a `connect`, and is imported only when its scheme is used."""
