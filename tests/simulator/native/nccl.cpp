// NCCL, between processes that map one file.
#include <fcntl.h>
#include <sys/mman.h>

#include <atomic>
#include <bit>
#include <random>

#include "device.h"

namespace {

constexpr size_t SLOT_BYTES = 1 << 20, MOST_RANKS = 8;
constexpr int NAP_MICROSECONDS = 200, MOST_NAPS = 1'500'000;
constexpr int SYSTEM_ERROR = 2;

enum Reduction { SUM, PRODUCT, MAXIMUM, MINIMUM, AVERAGE };  // as ncclRedOp_t

[[noreturn]] void give_up(const std::string& why) {
  fault(why);
  _exit(70);
}

struct Meeting {
  std::atomic<uint64_t> rounds[MOST_RANKS], calls[MOST_RANKS];
  char slots[MOST_RANKS][SLOT_BYTES];
};

struct UniqueId {
  char path[128];
};

struct Communicator {
  Meeting* meeting;
  int size, rank;

  void barrier() {
    const uint64_t round = ++meeting->rounds[rank];
    for (int other = 0; other < size; ++other)
      for (int naps = 0; meeting->rounds[other] < round; ++naps) {
        if (naps > MOST_NAPS) give_up("a collective waited for minutes");
        usleep(NAP_MICROSECONDS);
      }
  }

  void require_all_to_call(uint64_t call) {
    meeting->calls[rank] = call;
    barrier();
    for (int other = 0; other < size; ++other)
      if (meeting->calls[other] != call) give_up("the ranks call different collectives");
    barrier();
  }

  // Each rank offers `bytes` at `from`. `take` then finds a stretch of each offer in its slot.
  void exchange(const char* from, size_t bytes, std::function<void(size_t, size_t)> take) {
    for (size_t start = 0; start < bytes; start += SLOT_BYTES) {
      const size_t stretch = std::min(SLOT_BYTES, bytes - start);
      if (from) memcpy(meeting->slots[rank], from + start, stretch);
      barrier();
      take(start, stretch);
      barrier();
    }
  }
};

struct Bfloat16 {
  uint16_t bits;

  Bfloat16(double value) {
    const uint32_t wide = std::bit_cast<uint32_t>(float(value));
    const uint32_t to_nearest_even = 0x7fff + (wide >> 16 & 1);
    bits = value != value ? 0x7fc0 : (wide + to_nearest_even) >> 16;
  }
  explicit operator double() const { return std::bit_cast<float>(uint32_t(bits) << 16); }
};

double combine(double a, double b, Reduction how) {
  switch (how) {
    case PRODUCT: return a * b;
    case MAXIMUM: return std::max(a, b);
    case MINIMUM: return std::min(a, b);
    default: return a + b;
  }
}

// It rounds after each rank, as a ring does.
template <typename Number>
void fold(const Communicator& world, char* to, size_t bytes, Reduction how) {
  const auto offer_of = [&](int rank) { return (const Number*)world.meeting->slots[rank]; };
  for (size_t i = 0; i < bytes / sizeof(Number); ++i) {
    Number total = offer_of(0)[i];
    for (int rank = 1; rank < world.size; ++rank)
      total = Number(combine(double(total), double(offer_of(rank)[i]), how));
    ((Number*)to)[i] = how == AVERAGE ? Number(double(total) / world.size) : total;
  }
}

struct Type {
  size_t size;
  decltype(&fold<float>) fold_slots;
};

template <typename... Numbers>
constexpr Type TYPES_OF[] = {{sizeof(Numbers), fold<Numbers>}...};
// In the order of ncclDataType_t.
constexpr auto& TYPES = TYPES_OF<int8_t, uint8_t, int32_t, uint32_t, int64_t, uint64_t, _Float16,
                                 float, double, Bfloat16>;

// `to` is null on the ranks that get no result.
void reduce(Communicator* world, const char* from, char* to, size_t bytes, int type,
            Reduction how) {
  world->exchange(from, bytes, [&](size_t start, size_t stretch) {
    if (to) TYPES[type].fold_slots(*world, to + start, stretch, how);
  });
}

Range reading(const char* from, size_t bytes) { return {uint64_t(from), bytes, false}; }
Range writing(char* to, size_t bytes) { return {uint64_t(to), bytes, true}; }

int collective(const std::string& kind, Communicator* world, void* stream, Range read,
               Range written, std::function<void()> move) {
  const uint64_t bytes = std::max(read.size, written.size);
  Work work{.name = "nccl " + kind, .ranges = {read, written}, .exchanged_bytes = bytes};
  work.run = [=] {
    world->require_all_to_call(std::hash<std::string>()(kind) + bytes);
    if (!computes_values() && bytes > SMALL_BYTES) return;
    move();
    LOCKED;
    if (!computes_values()) state().small_writes.push_back(written);
  };
  return submit(stream, work) ? SYSTEM_ERROR : 0;
}

}  // namespace

extern "C" {

int ncclGetUniqueId(UniqueId* id) {
  *id = {};
  snprintf(id->path, sizeof id->path, "/tmp/simulated-nccl-%d-%x", getpid(),
           std::random_device()());
  return 0;
}

int ncclCommInitRank(Communicator** made, int size, UniqueId id, int rank) {
  const int file = open(id.path, O_RDWR | O_CREAT, 0600);
  if (file < 0 || ftruncate(file, sizeof(Meeting))) return SYSTEM_ERROR;
  void* shared = mmap(nullptr, sizeof(Meeting), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  *made = new Communicator{static_cast<Meeting*>(shared), size, rank};
  (*made)->barrier();
  unlink(id.path);
  return 0;
}

int ncclCommInitRankConfig(Communicator** made, int size, UniqueId id, int rank) {
  return ncclCommInitRank(made, size, id, rank);
}

int ncclCommGetAsyncError(void*, int* error) {
  *error = 0;
  return 0;
}

int ncclCommCount(Communicator* world, int* size) {
  *size = world->size;
  return 0;
}

int ncclCommUserRank(Communicator* world, int* rank) {
  *rank = world->rank;
  return 0;
}

int ncclCommFinalize() { return 0; }
int ncclCommDestroy() { return 0; }
int ncclCommAbort() { return 0; }
int ncclGroupStart() { return 0; }
int ncclGroupEnd() { return 0; }

int ncclAllReduce(const char* from, char* to, size_t count, int type, Reduction how,
                  Communicator* world, void* stream) {
  const size_t bytes = count * TYPES[type].size;
  return collective("all-reduce", world, stream, reading(from, bytes), writing(to, bytes),
                    [=] { reduce(world, from, to, bytes, type, how); });
}

int ncclReduce(const char* from, char* to, size_t count, int type, Reduction how, int root,
               Communicator* world, void* stream) {
  const size_t bytes = count * TYPES[type].size;
  const bool is_root = root == world->rank;
  return collective("reduce", world, stream, reading(from, bytes), writing(to, is_root ? bytes : 0),
                    [=] { reduce(world, from, is_root ? to : nullptr, bytes, type, how); });
}

int ncclReduceScatter(const char* from, char* to, size_t count, int type, Reduction how,
                      Communicator* world, void* stream) {
  const size_t bytes = count * TYPES[type].size, all_bytes = bytes * world->size;
  const auto move = [=] {
    const std::string offered(from, all_bytes);  // a copy, since `to` may lie within it
    for (int rank = 0; rank < world->size; ++rank)
      reduce(world, &offered[rank * bytes], rank == world->rank ? to : nullptr, bytes, type, how);
  };
  return collective("reduce-scatter", world, stream, reading(from, all_bytes), writing(to, bytes),
                    move);
}

int ncclAllGather(const char* from, char* to, size_t count, int type, Communicator* world,
                  void* stream) {
  const size_t bytes = count * TYPES[type].size;
  const auto take = [=](size_t start, size_t stretch) {
    for (int rank = 0; rank < world->size; ++rank)
      memcpy(to + rank * bytes + start, world->meeting->slots[rank], stretch);
  };
  return collective("all-gather", world, stream, reading(from, bytes),
                    writing(to, bytes * world->size), [=] { world->exchange(from, bytes, take); });
}

int ncclBroadcast(const char* from, char* to, size_t count, int type, int root, Communicator* world,
                  void* stream) {
  const size_t bytes = count * TYPES[type].size;
  const bool is_root = root == world->rank;
  const auto take = [=](size_t start, size_t stretch) {
    memcpy(to + start, world->meeting->slots[root], stretch);
  };
  return collective("broadcast", world, stream, reading(from, is_root ? bytes : 0),
                    writing(to, is_root && from == to ? 0 : bytes),
                    [=] { world->exchange(is_root ? from : nullptr, bytes, take); });
}

int ncclBcast(char* data, size_t count, int type, int root, Communicator* world, void* stream) {
  return ncclBroadcast(data, data, count, type, root, world, stream);
}
}
