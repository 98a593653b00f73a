// Runs a grid's threads as fibers. Each runs until it must wait, so a missing barrier shows as a wrong result.
#include <ucontext.h>

#include <cmath>
#include <cstdlib>
#include <cstring>

struct Index { unsigned x, y; };
extern "C" {
Index threadIdx, blockIdx, blockDim, gridDim;
}

namespace {
constexpr unsigned kMaxThreads = 1024, kWarp = 32, kStackBytes = 64 * 1024;
enum Status { kFine, kDeadlock, kBadShuffle, kBadGrid, kAssertion };

struct Barrier { unsigned arrived, generation; };
struct Fiber {
  ucontext_t context;
  bool done;
  Barrier* barrier;
  unsigned generation;
};

ucontext_t scheduler;
Fiber fibers[kMaxThreads];
alignas(16) char stacks[kMaxThreads][kStackBytes];
Barrier block_barrier, warp_barriers[kMaxThreads / kWarp];
unsigned long long lane_values[kMaxThreads];
void (*thread_body)(void**);
void** thread_arguments;
Status status;
unsigned blocks_run;

void wait_at(Barrier& barrier, unsigned count) {
  if (++barrier.arrived == count) {
    barrier = {0, barrier.generation + 1};
    return;
  }
  Fiber& self = fibers[threadIdx.x];
  self.barrier = &barrier;
  self.generation = barrier.generation;
  swapcontext(&self.context, &scheduler);
}

void start_thread() {
  thread_body(thread_arguments);
  fibers[threadIdx.x].done = true;
}

void run_block() {
  block_barrier = {};
  std::memset(warp_barriers, 0, sizeof warp_barriers);
  for (unsigned thread = 0; thread < blockDim.x; thread++) {
    Fiber& fiber = fibers[thread] = {};
    getcontext(&fiber.context);
    fiber.context.uc_stack = {stacks[thread], 0, kStackBytes};
    fiber.context.uc_link = &scheduler;
    makecontext(&fiber.context, start_thread, 0);
  }
  // CUDA promises no order, so every other block runs its threads backwards.
  const bool backwards = blocks_run++ % 2;
  for (unsigned running = blockDim.x; running && status == kFine;) {
    bool moved = false;
    for (unsigned turn = 0; turn < blockDim.x; turn++) {
      threadIdx.x = backwards ? blockDim.x - 1 - turn : turn;
      Fiber& fiber = fibers[threadIdx.x];
      if (fiber.done || (fiber.barrier && fiber.barrier->generation == fiber.generation)) continue;
      fiber.barrier = nullptr;
      swapcontext(&scheduler, &fiber.context);
      moved = true;
      running -= fiber.done;
    }
    if (!moved) status = kDeadlock;
  }
}

double half_value(unsigned bits) {
  const unsigned exponent = bits >> 10 & 31, fraction = bits & 1023;
  const double size = exponent == 31 ? (fraction ? NAN : INFINITY)
                      : exponent     ? std::ldexp(1024 + fraction, exponent - 25)
                                     : std::ldexp(fraction, -24);
  return bits & 0x8000 ? -size : size;
}

unsigned half_bits(double value) {
  if (std::isnan(value)) return 0x7fff;
  const unsigned sign = std::signbit(value) ? 0x8000 : 0;
  const double size = std::fabs(value);
  if (size >= 65520) return sign | 0x7c00;
  const int exponent = size < 0x1p-14 ? -14 : std::ilogb(size);
  return sign | (((exponent + 14) << 10) + (unsigned)std::rint(std::ldexp(size, 10 - exponent)));
}
}  // namespace

extern "C" {
void __syncthreads() { wait_at(block_barrier, blockDim.x); }

unsigned long long sim_shuffle_xor(unsigned mask, unsigned long long bits, int distance) {
  const unsigned self = threadIdx.x;
  if (mask != 0xffffffffu || distance < 0 || distance >= (int)kWarp) status = kBadShuffle;
  lane_values[self] = bits;
  wait_at(warp_barriers[self / kWarp], kWarp);
  bits = lane_values[self ^ (distance % kWarp)];
  wait_at(warp_barriers[self / kWarp], kWarp);
  return bits;
}

void sim_fail_assertion() { status = kAssertion; }

double sim_ptx(const char* instruction, double operand) {
  if (std::strstr(instruction, "\"cvt.f32.f16 ")) return half_value(operand);
  if (std::strstr(instruction, "\"cvt.rn.f16.f32 ") || std::strstr(instruction, "\"cvt.rn.f16.f64 "))
    return half_bits(operand);
  std::abort();
}

int sim_run(void (*thread)(void**), void** arguments, Index grid, unsigned threads) {
  if (!grid.x || !grid.y || grid.y > 65535 || !threads || threads > kMaxThreads) return kBadGrid;
  thread_body = thread;
  thread_arguments = arguments;
  gridDim = grid;
  blockDim = {threads, 1};
  status = kFine;
  for (blockIdx.y = 0; blockIdx.y < grid.y; blockIdx.y++)
    for (blockIdx.x = 0; blockIdx.x < grid.x && status == kFine; blockIdx.x++) run_block();
  return status;
}
}
