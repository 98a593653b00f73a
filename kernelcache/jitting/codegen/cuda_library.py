"""The device functions that generated CUDA calls. They need no header."""

from kernelcache.jitting.codegen.scalars import C_TYPES
from kernelcache.jitting.tracing.dtypes import TYPES

THREADS = 256

# Every thread of the block calls kc_exchange with the same distance. Within a warp it needs no memory.
PRELUDE = f"""#define KC_INLINE static __device__ __forceinline__
#define KC_INFINITY __int_as_float(0x7f800000)
template <typename T, int W> struct alignas(sizeof(T) * W) kc_pack {{ T at[W]; }};
template <typename T> KC_INLINE T kc_exchange(T value, int distance) {{
  if (distance < 32) return (T)__shfl_xor_sync(0xffffffffu, value, distance);
  __shared__ T values[{THREADS}];
  __syncthreads();
  values[threadIdx.x] = value;
  __syncthreads();
  return values[threadIdx.x ^ distance];
}}"""

# In PTX, since cuda_fp16.h is not on NVRTC's include path.
HALF_FUNCTIONS = """KC_INLINE float kc_from_half(unsigned short in) {
  float out; asm("cvt.f32.f16 %0, %1;" : "=f"(out) : "h"(in)); return out;
}
KC_INLINE unsigned short kc_to_half(float in) {
  unsigned short out; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(out) : "f"(in)); return out;
}
KC_INLINE unsigned short kc_double_to_half(double in) {
  unsigned short out; asm("cvt.rn.f16.f64 %0, %1;" : "=h"(out) : "d"(in)); return out;
}"""

# A sum as a float and its rounding errors. It stands in for a double, which most GPUs add 32 or 64 times as slowly.
PAIR_FUNCTIONS = """struct kc_pair { float sum, lost; };
KC_INLINE kc_pair kc_pair_add(kc_pair a, float b) {
  const float sum = a.sum + b, part = sum - a.sum;
  return {sum, a.lost + ((a.sum - (sum - part)) + (b - part))};
}
KC_INLINE kc_pair kc_pair_add(kc_pair a, kc_pair b) { return kc_pair_add(kc_pair{a.sum, a.lost + b.lost}, b.sum); }
KC_INLINE float kc_pair_total(kc_pair a) { return a.lost - a.lost == 0 ? a.sum + a.lost : a.sum; }
KC_INLINE kc_pair kc_exchange(kc_pair value, int distance) {
  const float sum = kc_exchange(value.sum, distance);
  return {sum, kc_exchange(value.lost, distance)};
}"""

# An element that is narrower than a word is swapped with its neighbours in that word, which keep their values.
_COMPARE_AND_SWAP = """template <auto Update, typename Word, typename T, typename Term>
KC_INLINE void kc_atomically(T* element, Term term) {
  const unsigned skipped = (unsigned long long)element % sizeof(Word);
  Word* const word = (Word*)((char*)element - skipped);
  for (Word seen = *word;;) {
    union { Word whole; T at[sizeof(Word) / sizeof(T)]; } next = {seen};
    next.at[skipped / sizeof(T)] = Update(next.at[skipped / sizeof(T)], term);
    const Word found = atomicCAS(word, seen, next.whole);
    if (found == seen) return;
    seen = found;
  }
}"""

_WORD_INTEGERS = ("int32", "uint32", "int64", "uint64")
# The ops that are one instruction, and the dtypes for which they are.
_ATOMICS = {
    "add": ("atomicAdd", (*_WORD_INTEGERS, "float32", "float64")),
    "maximum": ("atomicMax", _WORD_INTEGERS),
    "minimum": ("atomicMin", _WORD_INTEGERS),
}


def atomic_update(
    element: str, term: str, function: str, op: str, dtype: str, term_dtype: str
) -> tuple[str, dict[str, str]]:
    """Returns the statement that atomically sets an element to `function(element, term)`, and what it must define."""
    name, dtypes = _ATOMICS.get(op, ("", ()))
    if dtype == term_dtype and dtype in dtypes:
        # There is no atomicAdd for a signed 64-bit integer, and the unsigned one gives the same bits.
        c_type = C_TYPES["uint64" if (op, dtype) == ("add", "int64") else dtype]
        return f"{name}(({c_type}*)&{element}, ({c_type}){term});", {}
    word = C_TYPES["uint64" if TYPES[dtype].itemsize == 8 else "uint32"]
    return f"kc_atomically<{function}, {word}>(&{element}, {term});", {"compare and swap": _COMPARE_AND_SWAP}
