// Enough of CUDA for g++ to run an unchanged .cu file. Each thread of a block is a fiber that
// runs until its next barrier. The order of the fibers is chosen per launch, because a missing
// barrier often passes in ascending order.
#pragma once
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <random>
#include <utility>

#if defined(__SANITIZE_THREAD__)
#include <sanitizer/tsan_interface.h>
#define IF_TSAN(code) code
#else
#define IF_TSAN(code)
#endif

// The scheduler's own variables are shared by all fibers on purpose.
#define UNCHECKED __attribute__((noinline, no_sanitize("thread", "address")))

#if defined(__SANITIZE_THREAD__) || defined(__SANITIZE_ADDRESS__)
#define __shared__ static
inline void poison_shared() {}
#else
// In a section of its own, so that each block starts on NaNs instead of the last block's values.
#define __shared__ static __attribute__((section("shared_memory")))
// Weak, because a source without shared memory has no such section.
[[gnu::weak]] extern char __start_shared_memory[], __stop_shared_memory[];
inline void poison_shared() {
  std::fill(__start_shared_memory, __stop_shared_memory, char(0xff));
}
#endif

namespace emulator {

enum Order { ASCENDING, REVERSED, SHUFFLED };
enum Failure { NONE, TOO_MANY_THREADS, DIVERGENT_BARRIER };
constexpr int MOST_THREADS = 1024, STACK = 64 << 10, FINISHED = -1;

struct Index {
  unsigned x, y, z;
};

struct Fiber {
  ucontext_t context;
  char* stack;
  void* sanitizer;
  int barrier;  // the source line that it waits at
};

static Fiber fibers[MOST_THREADS], scheduler;
static Index block_size;
static unsigned block, running, round_number;
static void (*body)(void**);
static void** arguments;
// One token per round's parity: a fast fiber must not publish to a slow one within a round.
[[maybe_unused]] static char round_tokens[2], block_start, block_end;

UNCHECKED static Index thread_index() { return {running % block_size.x, running / block_size.x, 0}; }
UNCHECKED static Index block_index() { return {block, 0, 0}; }
UNCHECKED static Index block_dim() { return block_size; }

UNCHECKED static void switch_to(Fiber& from, Fiber& to) {
  IF_TSAN(__tsan_switch_to_fiber(to.sanitizer, __tsan_switch_to_fiber_no_sync));
  swapcontext(&from.context, &to.context);
}

UNCHECKED static void wait_at(int line) {
  [[maybe_unused]] char* token = &round_tokens[round_number % 2];
  fibers[running].barrier = line;
  IF_TSAN(__tsan_release(token));
  switch_to(fibers[running], scheduler);
  IF_TSAN(__tsan_acquire(token));
}

UNCHECKED static void fiber_main() {
  for (;;) {
    IF_TSAN(__tsan_acquire(&block_start));
    body(arguments);
    IF_TSAN(__tsan_release(&block_end));
    fibers[running].barrier = FINISHED;
    switch_to(fibers[running], scheduler);
  }
}

UNCHECKED static void start(Fiber& fiber) {
  if (!fiber.stack) {
    fiber.stack = static_cast<char*>(std::malloc(STACK));
    IF_TSAN(fiber.sanitizer = __tsan_create_fiber(0));
  }
  getcontext(&fiber.context);
  fiber.context.uc_stack.ss_sp = fiber.stack;
  fiber.context.uc_stack.ss_size = STACK;
  makecontext(&fiber.context, fiber_main, 0);
  // Otherwise AddressSanitizer would forget the stack's guard zones at every switch.
  fiber.context.uc_stack = {};
}

UNCHECKED static int run(void (*kernel)(void**), unsigned bound, unsigned blocks, Index size,
                         void** packed, int order) {
  const unsigned threads = size.x * size.y;
  if (threads > bound) return TOO_MANY_THREADS;
  body = kernel, arguments = packed, block_size = size;
  IF_TSAN(scheduler.sanitizer = __tsan_get_current_fiber());
  std::mt19937 random(1);
  unsigned turns[MOST_THREADS];
  for (unsigned i = 0; i < threads; ++i) {
    turns[i] = order == REVERSED ? threads - 1 - i : i;
    if (!fibers[i].stack || fibers[i].barrier != FINISHED) start(fibers[i]);
  }
  for (unsigned count = 0; count < blocks; ++count) {
    block = order == ASCENDING ? count : blocks - 1 - count;
    poison_shared();
    IF_TSAN(__tsan_release(&block_start));
    do {
      if (order == SHUFFLED) std::shuffle(turns, turns + threads, random);
      for (unsigned i = 0; i < threads; ++i) switch_to(scheduler, fibers[running = turns[i]]);
      for (unsigned i = 1; i < threads; ++i)
        if (fibers[i].barrier != fibers[0].barrier) return DIVERGENT_BARRIER;
      ++round_number;
    } while (fibers[0].barrier != FINISHED);
    IF_TSAN(__tsan_acquire(&block_end));
  }
  return NONE;
}

// Reads each argument through its pointer with the kernel's own type, as the driver does.
template <typename... Types, size_t... I>
void call(void (*kernel)(Types...), void** packed, std::index_sequence<I...>) {
  kernel(*static_cast<Types*>(packed[I])...);
}

template <typename... Types>
void call(void (*kernel)(Types...), void** packed) {
  call(kernel, packed, std::index_sequence_for<Types...>{});
}

}  // namespace emulator

#define EXPORT_KERNEL(name, bound)                                                             \
  extern "C" int emulate_##name(unsigned blocks, unsigned x, unsigned y, void** packed,        \
                                int order) {                                                   \
    return emulator::run([](void** p) { emulator::call(name, p); }, bound, blocks, {x, y, 1},  \
                         packed, order);                                                       \
  }

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __syncthreads() emulator::wait_at(__LINE__)
#define __syncwarp() void()  // only ever a hint to the compiler here
#define threadIdx emulator::thread_index()
#define blockIdx emulator::block_index()
#define blockDim emulator::block_dim()
#define __expf(x) exp2f((x) * 1.44269504f)
#define __fdividef(a, b) ((a) / (b))
#define __fmul_rn(a, b) ((a) * (b))
#define rsqrtf(x) (1.f / sqrtf(x))
using std::min;

template <typename To, typename From>
To same_bits(From value) {
  To result;
  std::memcpy(&result, &value, sizeof result);
  return result;
}

inline float __uint_as_float(unsigned bits) { return same_bits<float>(bits); }
inline unsigned __float_as_uint(float value) { return same_bits<unsigned>(value); }

// In place of cuda/half.cuh, and without _Float16, which compilers before GCC 12 lack.
#define RWKVTRAIN_HALF_CUH
inline float half_to_float(unsigned short bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float size = exponent == 31 ? (fraction ? NAN : INFINITY)
                     : exponent     ? std::ldexp(1024.f + fraction, exponent - 25)
                                    : std::ldexp(float(fraction), -24);
  return bits >> 15 ? -size : size;
}

inline unsigned short float_to_half(float value) {
  const int sign = std::signbit(value) << 15;
  const float size = std::fabs(value);
  if (std::isnan(value)) return 0x7fff;
  if (size >= 65520.f) return sign | 0x7c00;
  const int exponent = std::max(-14, size ? std::ilogb(size) : -14);
  return sign | (((exponent + 14) << 10) + int(std::nearbyint(std::ldexp(size, 10 - exponent))));
}
