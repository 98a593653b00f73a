"""What a Python runs as it starts, from kernelcache.pth: the start-up hook, and its part in a run of KERNELCACHE_AUTO.

Any program may be starting, so these modules import only the standard library, and little of that. They are loaded
within `_kernelcache_early`, a second name for the package that skips kernelcache's own import. Their imports are
therefore relative.
"""
