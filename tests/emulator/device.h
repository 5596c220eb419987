// Enough of CUDA for g++ to run an unchanged .cu file. Each thread of a block is a fiber that
// runs until its next barrier or shuffle. The order of the fibers is chosen per launch, because a
// missing barrier often passes in ascending order.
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
#define UNCHECKED __attribute__((noinline, no_sanitize("thread", "address", "alignment")))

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
enum Failure { NONE, TOO_MANY_THREADS, DIVERGENT_BARRIER, DIVERGENT_WARP, MISALIGNED };
constexpr int MAX_THREADS = 1024, WARP = 32, STACK = 64 << 10;
// What a fiber waits at, if not a source line.
constexpr int FINISHED = -1, ANY_LINE = -2, UNDER_WAY = -3;

struct Index {
  unsigned x, y, z;
};

struct Fiber {
  ucontext_t context;  // only to start it: swapcontext would make a system call at every switch
  void* resume_at[5];
  bool started;
  char* stack;
  void* sanitizer;
  int barrier;    // the source line that it waits at
  unsigned mask;  // the lanes that it waits for, or none if it waits for the block
  unsigned source_lane, warp_syncs;
  unsigned long long offered, received;
};

static Fiber fibers[MAX_THREADS], scheduler;
static Index block_size;
static unsigned block, block_count, running, round_number;
static unsigned ready[MAX_THREADS], ready_count;  // a stack of the fibers that can go on
static bool misaligned;
static void (*body)(void**);
static void** arguments;
// One token per round's parity: a fast fiber must not publish to a slow one within a round.
[[maybe_unused]] static char round_tokens[2], warp_tokens[MAX_THREADS / WARP][2];
[[maybe_unused]] static char block_start, block_end;

UNCHECKED static Index thread_index() { return {running % block_size.x, running / block_size.x, 0}; }
UNCHECKED static Index block_index() { return {block, 0, 0}; }
UNCHECKED static Index block_dim() { return block_size; }
UNCHECKED static Index grid_dim() { return {block_count, 1, 1}; }
UNCHECKED static int lane_index() { return running % WARP; }

UNCHECKED static void resume(Fiber& fiber) {
  if (fiber.started) __builtin_longjmp(fiber.resume_at, 1);
  fiber.started = true;
  setcontext(&fiber.context);
}

UNCHECKED static void switch_to(Fiber& from, Fiber& to) {
  IF_TSAN(__tsan_switch_to_fiber(to.sanitizer, __tsan_switch_to_fiber_no_sync));
  if (!__builtin_setjmp(from.resume_at)) resume(to);
}

UNCHECKED static void pause(int line, unsigned mask) {
  Fiber& fiber = fibers[running];
  fiber.barrier = line, fiber.mask = mask;
  switch_to(fiber, scheduler);
}

UNCHECKED static void wait_at(int line) {
  [[maybe_unused]] char* token = &round_tokens[round_number % 2];
  IF_TSAN(__tsan_release(token));
  pause(line, 0);
  IF_TSAN(__tsan_acquire(token));
}

UNCHECKED static void wait_for_warp(unsigned mask = ~0u) {
  [[maybe_unused]] char* token = &warp_tokens[running / WARP][fibers[running].warp_syncs++ % 2];
  IF_TSAN(__tsan_release(token));
  pause(ANY_LINE, mask);
  IF_TSAN(__tsan_acquire(token));
}

// As on a GPU, this orders no access to memory: ThreadSanitizer is told nothing.
UNCHECKED static unsigned long long exchange(int line, unsigned mask, unsigned long long bits,
                                             int source_lane) {
  fibers[running].offered = bits, fibers[running].source_lane = source_lane;
  pause(line, mask);
  return fibers[running].received;
}

enum Shuffle { FROM_LANE, UP, DOWN, XOR };

template <Shuffle KIND, typename Value>
Value shuffle(int line, unsigned mask, Value value, int operand, int width = WARP) {
  static_assert(sizeof(Value) == 4 || sizeof(Value) == 8);
  const int lane = lane_index(), first = lane / width * width;
  const int source = KIND == FROM_LANE ? first + (operand & (width - 1))
                     : KIND == UP      ? lane - operand
                     : KIND == DOWN    ? lane + operand
                                       : lane ^ operand;
  const bool in_reach = source < first + width && (source >= first || KIND == XOR);
  unsigned long long bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = exchange(line, mask, bits, in_reach ? source : lane);
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

// If `thread` was the last that its lanes waited for, they go on, and before any other warp:
// warps that kept in step would hide a missing barrier.
UNCHECKED static void release_lanes(unsigned thread, unsigned threads, int order) {
  const unsigned first = thread / WARP * WARP, lanes = threads - first < WARP ? threads - first : WARP;
  const unsigned mask = fibers[thread].mask;
  const int line = fibers[thread].barrier;
  Fiber* warp = fibers + first;
  if (!(mask >> thread % WARP & 1)) return;
  for (unsigned i = 0; i < lanes; ++i) {
    const unsigned lane = order == ASCENDING ? lanes - 1 - i : i;  // the likeliest to be late first
    if (mask >> lane & 1 && (warp[lane].mask != mask || warp[lane].barrier != line)) return;
  }
  for (unsigned i = 0; i < lanes; ++i) {
    const unsigned lane = order == ASCENDING ? lanes - 1 - i : i, source = warp[lane].source_lane;
    if (!(mask >> lane & 1)) continue;
    // What an absent lane gives is undefined; here it is a NaN.
    warp[lane].received = source < lanes && mask >> source & 1 ? warp[source].offered : ~0ull;
    warp[lane].barrier = UNDER_WAY, warp[lane].mask = 0;
    ready[ready_count++] = first + lane;
  }
}

UNCHECKED static void fiber_main() {
  for (;;) {
    IF_TSAN(__tsan_acquire(&block_start));
    fibers[running].warp_syncs = 0;
    body(arguments);
    IF_TSAN(__tsan_release(&block_end));
    pause(FINISHED, 0);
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
  fiber.started = false, fiber.mask = 0;
}

// Runs every thread of the block up to its next barrier.
UNCHECKED static Failure run_round(const unsigned* turns, unsigned threads, int order) {
  for (ready_count = 0; ready_count < threads; ++ready_count)
    ready[ready_count] = turns[threads - 1 - ready_count];
  while (ready_count) {
    running = ready[--ready_count];
    switch_to(scheduler, fibers[running]);
    if (misaligned) return MISALIGNED;
    release_lanes(running, threads, order);
  }
  for (unsigned i = 0; i < threads; ++i)
    if (fibers[i].mask) return DIVERGENT_WARP;
  for (unsigned i = 1; i < threads; ++i)
    if (fibers[i].barrier != fibers[0].barrier) return DIVERGENT_BARRIER;
  ++round_number;
  return NONE;
}

UNCHECKED static int run(void (*kernel)(void**), unsigned bound, unsigned blocks, Index size,
                         void** packed, int order) {
  const unsigned threads = size.x * size.y;
  if (threads > bound) return TOO_MANY_THREADS;
  body = kernel, arguments = packed, block_size = size, block_count = blocks;
  misaligned = false, scheduler.started = true;
  IF_TSAN(scheduler.sanitizer = __tsan_get_current_fiber());
  std::mt19937 random(1);
  unsigned turns[MAX_THREADS];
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
      if (const Failure failure = run_round(turns, threads, order)) return failure;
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

#if !defined(__SANITIZE_THREAD__) && !defined(__SANITIZE_ADDRESS__)
// What -fsanitize=alignment calls. The launch fails, as on a GPU, and the process lives on.
extern "C" [[gnu::visibility("hidden")]] UNCHECKED void __ubsan_handle_type_mismatch_v1(void*, void*) {
  emulator::misaligned = true;
  emulator::pause(emulator::UNDER_WAY, 0);
}
#endif

#define EXPORT_KERNEL(name, bound) EXPORT_EXPANDED(name, bound)  // the name may be a macro
#define EXPORT_EXPANDED(name, bound)                                                           \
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
#define BLOCK_BARRIER() emulator::wait_at(emulator::ANY_LINE)  // PTX's barrier.sync
#define __syncwarp(...) emulator::wait_for_warp(__VA_ARGS__)
#define __shfl_sync(...) emulator::shuffle<emulator::FROM_LANE>(__LINE__, __VA_ARGS__)
#define __shfl_up_sync(...) emulator::shuffle<emulator::UP>(__LINE__, __VA_ARGS__)
#define __shfl_down_sync(...) emulator::shuffle<emulator::DOWN>(__LINE__, __VA_ARGS__)
#define __shfl_xor_sync(...) emulator::shuffle<emulator::XOR>(__LINE__, __VA_ARGS__)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define threadIdx emulator::thread_index()
#define blockIdx emulator::block_index()
#define blockDim emulator::block_dim()
#define gridDim emulator::grid_dim()
#define __expf(x) exp2f((x) * 1.44269504f)
#define __fdividef(a, b) ((a) / (b))
#define __fmul_rn(a, b) ((a) * (b))
#define rsqrtf(x) (1.f / sqrtf(x))
using std::max;
using std::min;

#define VECTOR_TYPES(name, Scalar)                                    \
  struct alignas(8) name##2 { Scalar x, y; };                         \
  struct alignas(16) name##4 { Scalar x, y, z, w; };                  \
  inline name##2 make_##name##2(Scalar x, Scalar y) { return {x, y}; } \
  inline name##4 make_##name##4(Scalar x, Scalar y, Scalar z, Scalar w) { return {x, y, z, w}; }
VECTOR_TYPES(float, float)
VECTOR_TYPES(uint, unsigned)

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
