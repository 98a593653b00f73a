"""The CUDA function that looks for an index outside its axis.

Every kernel that indexes by an array carries it. So it needs no entry of its own, and a GPU needs the same recipes
as a CPU, which checks indices with NumPy.
"""

# Appended to a kernel's symbol.
CHECK = "_check"
# How many axes of the indices one launch goes over.
AXES = 3

# `width` is an index's size in bytes, and is negative for a signed one. `found` gets an index that is out of range,
# which is never 0, as no empty axis is checked here. Where the host cannot look, it is null, and the kernel asserts.
_BODY = """(const char* indices, long long width, long long n0, long long n1, long long n2,
    long long s0, long long s1, long long s2, long long size, volatile long long* found) {
  const long long count = n0 * n1 * n2, step = (long long)gridDim.x * blockDim.x;
  for (long long at = (long long)blockIdx.x * blockDim.x + threadIdx.x; at < count; at += step) {
    const char* p = indices + (n2 == count ? at * s2 : at / n2 / n1 * s0 + at / n2 % n1 * s1 + at % n2 * s2);
    long long index;
    switch (width) {
      case 1: index = *(const unsigned char*)p; break;
      case -1: index = *(const signed char*)p; break;
      case 2: index = *(const unsigned short*)p; break;
      case -2: index = *(const short*)p; break;
      case 4: index = *(const unsigned int*)p; break;
      case -4: index = *(const int*)p; break;
      default: index = *(const long long*)p;
    }
    if (index < -size || index >= size) {
      assert(found && "kc.jit: an index is out of bounds");
      if (found && !*found) *found = index;
      return;
    }
  }
}"""


def check_function(heading: str, symbol: str) -> str:
    """Returns the function's source, for the kernel with this symbol."""
    return f"{heading} {symbol}{CHECK}{_BODY}"
