"""The store on this machine's disk, and the compile lock."""
