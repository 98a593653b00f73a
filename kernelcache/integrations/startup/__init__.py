"""The folder that `kernelcache run` puts on PYTHONPATH. It holds nothing but sitecustomize."""
