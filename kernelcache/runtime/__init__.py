"""jit and Executable: where a traced function, the cache and a device meet."""
