"""What several of the CUDA tests need."""

from kernelcache.compilers.nvrtc import library, toolchain


def compiled(source, *options, output="CUBIN"):
    given = library.Input(source.encode(), (*toolchain.OPTIONS, *options, "-arch=sm_90"))
    return library.compile_program(toolchain.find(None).path, given, output)


def keep_busy(cupy):
    """Queues about a second of work on the current stream."""
    source = 'extern "C" __global__ void spin() { for (long long t = clock64(); clock64() - t < 1500000000;); }'
    cupy.RawKernel(source, "spin")((1,), (1,), ())
