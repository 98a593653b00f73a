"""The read-only page of `kernelcache serve`. It has no script, and needs nothing from another host."""
