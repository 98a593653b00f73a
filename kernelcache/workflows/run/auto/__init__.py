"""The watcher of a job under KERNELCACHE_AUTO. The job's own side is in integrations/early."""
