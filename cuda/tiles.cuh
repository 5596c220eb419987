// How the recurrences over single channels move a tile, and scan it over time.
//
// A tile is TILE steps of LANES channels, and half a warp takes each chunk of it. To move the
// chunk, a thread takes 16-byte vectors of its rows. To compute, a thread takes a column: all steps
// of one channel. Shared memory turns the one into the other, within the warp.
#pragma once
#include "vectors.cuh"

static_assert(LANES == 16 && CHUNKS == LANES, "the scan transposes a square of half-warps");

// A thread's vectors of one tensor's chunk.
template <typename Stored>
struct Rows {
  static constexpr int VECTOR = 16 / sizeof(Stored), PER_ROW = LANES / VECTOR,
                       COUNT = STEPS / VECTOR;
  Vector<Stored, VECTOR> vectors[COUNT];

  __device__ static int step(int index) { return index * VECTOR + threadIdx.x / PER_ROW; }
  __device__ static int lane() { return threadIdx.x % PER_ROW * VECTOR; }

  // What lies past the range or the last channel is zero.
  __device__ void fetch(const Stored* tensor, const TileIndex& where, int begin) {
    EACH(index, COUNT) {
      const int at = begin + step(index);
      vectors[index] =
          read_vector<VECTOR>(tensor + where.in_tile(at, lane()), where.left(at, lane()));
    }
  }

  __device__ void write(Stored* tensor, const TileIndex& where, int begin) const {
    EACH(index, COUNT) {
      const int at = begin + step(index);
      write_vector(tensor + where.in_tile(at, lane()), vectors[index], where.left(at, lane()));
    }
  }
};

// A tile in shared memory. A padding row puts the two chunks of a warp into different banks.
template <typename Stored, int PADDING_ROWS = 1>
struct alignas(16) Staged {
  using Moved = Rows<Stored>;
  using Piece = Vector<Stored, Moved::VECTOR>;
  Stored cells[CHUNKS][STEPS + PADDING_ROWS][LANES];

  __device__ Stored& column(int step) { return cells[threadIdx.y][step][threadIdx.x]; }

  __device__ void put(const Moved& rows) {
    EACH(index, Moved::COUNT) *piece(index) = rows.vectors[index];
  }

  __device__ Moved rows() {
    Moved rows;
    EACH(index, Moved::COUNT) rows.vectors[index] = *piece(index);
    return rows;
  }

  __device__ Piece* piece(int index) {
    return reinterpret_cast<Piece*>(&cells[threadIdx.y][Moved::step(index)][Moved::lane()]);
  }
};

// The padding column serves the transposed accesses.
template <typename Piece>
struct ScanBuffer {
  Piece given[CHUNKS][LANES + 1], scanned[CHUNKS][LANES + 1];
};

template <typename Piece>
struct Scanned {
  Piece before;   // all that precedes this thread's chunk
  Piece through;  // the same with this chunk
  Piece total;    // the same with the whole tile
};

__device__ inline float from_lane_before(float x, int reach) {
  return __shfl_up_sync(ALL_LANES, x, reach, CHUNKS);
}

// Scans the chunks of a tile: half a warp takes each channel, and joins its chunks by shuffles.
// `join(earlier, later)` must be associative. Every thread of the block has to call this.
template <typename Piece>
__device__ inline Scanned<Piece> scan(Piece carried, Piece mine, int position,
                                      ScanBuffer<Piece>& buffer) {
  const int lane = threadIdx.x;
  buffer.given[position][lane] = position == 0 ? join(carried, mine) : mine;
  __syncthreads();  // pieces written
  Piece piece = buffer.given[lane][threadIdx.y];
#pragma unroll
  for (int reach = 1; reach < CHUNKS; reach *= 2) {
    const Piece joined = join(from_lane_before(piece, reach), piece);
    if (lane >= reach) piece = joined;
  }
  buffer.scanned[lane][threadIdx.y] = piece;
  __syncthreads();  // results written
  Scanned<Piece> result = {carried, buffer.scanned[position][lane],
                           buffer.scanned[CHUNKS - 1][lane]};
  if (position > 0) result.before = buffer.scanned[position - 1][lane];
  return result;
}
