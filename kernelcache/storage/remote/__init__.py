"""A remote as a tier of a cache, which a job never waits long for."""
