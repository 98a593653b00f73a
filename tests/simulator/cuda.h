// Lets generated CUDA source compile, unchanged, as C++ for the host. scheduler.cpp runs its threads.
#pragma once

struct Index { unsigned x, y; };
extern "C" {
extern Index threadIdx, blockIdx, blockDim, gridDim;
void __syncthreads();
unsigned long long sim_shuffle_xor(unsigned mask, unsigned long long bits, int distance);
void sim_fail_assertion();
double sim_ptx(const char* instruction, double operand);
int sim_run(void (*thread)(void**), void** arguments, Index grid, unsigned threads);
}

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
// Blocks run one after another, so one copy serves them all.
#define __shared__ static
#define assert(condition) ((condition) ? (void)0 : sim_fail_assertion())
#define asm(...) out = sim_ptx(#__VA_ARGS__, in)

inline float __int_as_float(int bits) {
  float value;
  __builtin_memcpy(&value, &bits, 4);
  return value;
}

template <typename T> T __shfl_xor_sync(unsigned mask, T value, int distance) {
  unsigned long long bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  bits = sim_shuffle_xor(mask, bits, distance);
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

// A thread runs until it waits, so any update is atomic.
template <typename T> T atomicAdd(T* at, T term) { const T old = *at; *at = old + term; return old; }
template <typename T> T atomicMax(T* at, T term) { const T old = *at; *at = old > term ? old : term; return old; }
template <typename T> T atomicMin(T* at, T term) { const T old = *at; *at = old < term ? old : term; return old; }
template <typename T> T atomicCAS(T* at, T expected, T next) {
  const T old = *at;
  if (old == expected) *at = next;
  return old;
}

// Declared by hand, since <math.h> would take longer to compile than the kernel.
#define ONE(name) extern "C" double name(double) noexcept; extern "C" float name##f(float) noexcept;
#define TWO(name) extern "C" double name(double, double) noexcept; extern "C" float name##f(float, float) noexcept;
ONE(fabs) ONE(floor) ONE(ceil) ONE(trunc) ONE(rint) ONE(sqrt) ONE(cbrt) ONE(exp) ONE(exp2) ONE(expm1) ONE(log)
ONE(log2) ONE(log10) ONE(log1p) ONE(sin) ONE(cos) ONE(tan) ONE(asin) ONE(acos) ONE(atan) ONE(sinh) ONE(cosh)
ONE(tanh) ONE(asinh) ONE(acosh) ONE(atanh) ONE(erf) ONE(erfc)
TWO(fmod) TWO(pow) TWO(copysign) TWO(hypot) TWO(atan2)

// Reads each argument as the kernel's own parameter type, as the driver does.
template <unsigned... At> struct Positions {
  template <typename... Parameters> static void call(void (*kernel)(Parameters...), void** arguments) {
    kernel(*(Parameters*)arguments[At]...);
  }
};
template <unsigned Count, unsigned... At> struct Upto : Upto<Count - 1, Count - 1, At...> {};
template <unsigned... At> struct Upto<0, At...> : Positions<At...> {};

template <auto Kernel, typename... Parameters>
int sim_launch(void (*)(Parameters...), void** arguments, const int* sizes, int count, Index grid, unsigned threads) {
  const int wanted[] = {sizeof(Parameters)...};
  if (count != sizeof...(Parameters)) return -1;
  for (int at = 0; at < count; at++)
    if (sizes[at] != wanted[at]) return -1;
  return sim_run([](void** given) { Upto<sizeof...(Parameters)>::call(Kernel, given); }, arguments, grid, threads);
}

#define SIM_EXPORT(kernel)                                                                                      \
  extern "C" int launch_##kernel(void** arguments, const int* sizes, int count, unsigned x, unsigned y, unsigned n) { \
    return sim_launch<kernel>(kernel, arguments, sizes, count, Index{x, y}, n);                                 \
  }
