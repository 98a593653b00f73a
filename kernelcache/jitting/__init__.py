"""All of `kc.jit`. A package named `jit` would replace that function as an attribute of `kernelcache`."""
