"""Which files a compile read, and whether they are still the same."""
