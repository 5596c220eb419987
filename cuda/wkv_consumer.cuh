// The consumers of wkv_tiled.cu. Each keeps a tile of SUMMED x OWNED entries of the matrix.
#pragma once
#include "wkv_layout.cuh"

#define EACH_OWNED(j) _Pragma("unroll") for (int j = 0; j < OWNED; ++j)
#define EACH_ENTRY(i, j) _Pragma("unroll") for (int i = 0; i < SUMMED; ++i) EACH_OWNED(j)

template <bool BACKWARDS>
struct Consumer {
  static constexpr int GROUP_LANES = 32 / GROUPS, SPAN_CHUNKS = SPAN / CHUNK,
                       UNROLLED = CONSUMER_UNROLL;
  using Row = float[SUMMED];
  using Owned = float[OWNED];

  const BlockRange<BACKWARDS>& range;
  const Tensors& tensors;
  const int group, first_owned;  // the latter within the block's WIDTH
  float matrix[SUMMED][OWNED];

  __device__ Consumer(const BlockRange<BACKWARDS>& range, const Tensors& tensors)
      : range(range),
        tensors(tensors),
        group(threadIdx.x % 32 / GROUP_LANES),
        first_owned((threadIdx.x / 32 * GROUP_LANES + threadIdx.x % GROUP_LANES) * OWNED) {}

  __device__ __forceinline__ void run(const Staged (&staged)[2], Results (&results)[2]) {
    load_matrix();
    BLOCK_BARRIER();  // the first chunk is staged
#pragma unroll 1
    for (int iteration = 0; iteration < range.chunks; ++iteration) {
      if (!BY_KEY && crosses_border(iteration)) store_span_state(iteration);
      for_each_step(staged[iteration % 2], results[iteration % 2]);
      BLOCK_BARRIER();  // this chunk's results are written, and the next is staged
    }
    if (BY_KEY && !BACKWARDS) store_span_end();
    if (!BY_KEY && tensors.end) EACH_ENTRY(i, j) tensors.end[in_state(i, j)] = matrix[i][j];
  }

  __device__ __forceinline__ void for_each_step(const Staged& chunk, Results& results) {
    if (IS_WKV7 && BACKWARDS) decay(chunk.decays[0]);
#pragma unroll UNROLLED
    for (int count = 0; count < CHUNK; ++count) {
      if constexpr (IS_WKV7) wkv7_step(chunk, range.step_at(count), results);
      else if constexpr (WRITES_LATE) wkv6_late_step(chunk, range.step_at(count), results);
      else wkv6_step(chunk, range.step_at(count), results);
    }
    if (IS_WKV7 && !BACKWARDS) decay(chunk.decays[0]);
  }

  // RWKV-5 and 6: their step and its gradient have the same form.
  __device__ __forceinline__ void wkv6_step(const Staged& chunk, int step, Results& results) {
    Owned factors, sums;
    EACH_OWNED(j) factors[j] = chunk.factors[MAIN][step][first_owned + j];
    read(chunk.read_rows[MAIN][step], sums);
    decay(chunk.decays[step]);
    write(chunk.write_rows[MAIN][step], factors);
    publish(sums, results[MAIN][step]);
  }

  // The same, where the write is that of the step before.
  __device__ __forceinline__ void wkv6_late_step(const Staged& chunk, int step, Results& results) {
    Owned factors, older, whole;
    EACH_OWNED(j) factors[j] = chunk.factors[MAIN][step][first_owned + j];
    read(chunk.read_rows[MAIN][step], older);
    const float overlap = dot(chunk.read_rows[MAIN][step], chunk.write_rows[MAIN][step]);
    EACH_OWNED(j) whole[j] = older[j] + overlap * factors[j];
    write(chunk.write_rows[MAIN][step], factors);
    decay(chunk.decays[step]);
    publish(whole, results[MAIN][step]);
    publish(older, results[OLDER][step]);
  }

  // RWKV-7. The producers have folded its decay into the rows and factors.
  __device__ __forceinline__ void wkv7_step(const Staged& chunk, int step, Results& results) {
    Owned factors, removal_factors, sums, removal_sums;
    EACH_OWNED(j) factors[j] = chunk.factors[MAIN][step][first_owned + j];
    if constexpr (BY_KEY)
      EACH_OWNED(j) removal_factors[j] = chunk.factors[REMOVAL][step][first_owned + j];

    if (BACKWARDS) write(chunk.write_rows[MAIN][step], factors);
    read(chunk.read_rows[REMOVAL][step], removal_sums);
    // By value, what was just read is written back, so each lane needs the whole sums.
    if (!BY_KEY) add_over_groups(removal_sums);
    if (BACKWARDS) read(chunk.read_rows[MAIN][step], sums);
    else write(chunk.write_rows[MAIN][step], factors);
    write(chunk.write_rows[REMOVAL][step], BY_KEY ? removal_factors : removal_sums);
    if (!BACKWARDS) read(chunk.read_rows[MAIN][step], sums);

    if (BY_KEY) publish(removal_sums, results[REMOVAL][step]);
    publish(sums, results[MAIN][step]);
    if (!BY_KEY && group == 0)
      EACH_OWNED(j) results[REMOVAL][step][first_owned + j] = removal_sums[j];
  }

  __device__ __forceinline__ void read(const float* shared_row, Owned& sums) const {
    Row row;
    load_row(shared_row, row);
    EACH_OWNED(j) sums[j] = 0.f;
    EACH_ENTRY(i, j) sums[j] += matrix[i][j] * row[i];
  }

  __device__ __forceinline__ void write(const float* shared_row, const Owned& factors) {
    Row row;
    load_row(shared_row, row);
    EACH_ENTRY(i, j) matrix[i][j] += row[i] * factors[j];
  }

  __device__ __forceinline__ float dot(const float* shared_row, const float* other_row) const {
    Row row, other;
    load_row(shared_row, row);
    load_row(other_row, other);
    float sum = 0.f;
#pragma unroll
    for (int i = 0; i < SUMMED; ++i) sum += row[i] * other[i];
    return sum;
  }

  __device__ __forceinline__ void decay(const float* by_key) {
    if constexpr (BY_KEY) {
      EACH_ENTRY(i, j) matrix[i][j] *= by_key[first_owned + j];
    } else {
      Row row;
      load_row(by_key, row);
      EACH_ENTRY(i, j) matrix[i][j] *= row[i];
    }
  }

  // The groups interleave by fours, so that a warp's 16-byte loads meet no bank twice.
  __device__ int summed_index(int i) const { return (i / 4 * GROUPS + group) * 4 + i % 4; }

  __device__ __forceinline__ void load_row(const float* shared_row, Row& row) const {
#pragma unroll
    for (int i = 0; i < SUMMED; i += 4) {
      const float4 four = *reinterpret_cast<const float4*>(shared_row + summed_index(i));
      row[i] = four.x, row[i + 1] = four.y, row[i + 2] = four.z, row[i + 3] = four.w;
    }
  }

  __device__ __forceinline__ static void add_over_groups(Owned& sums) {
#pragma unroll
    for (int mask = 16; mask >= GROUP_LANES; mask /= 2)
      EACH_OWNED(j) sums[j] += __shfl_xor_sync(~0u, sums[j], mask);
  }

  // Adds over the groups in fewer shuffles: in each round a lane gives half of its COUNT sums away.
  // It ends with one, in sums[0].
  template <int COUNT = OWNED, int MASK = 16>
  __device__ __forceinline__ static void add_and_spread(Owned& sums) {
    if constexpr (COUNT == 1) {
      sums[0] += __shfl_xor_sync(~0u, sums[0], MASK);
    } else {
      const bool keeps_upper = threadIdx.x & MASK;
#pragma unroll
      for (int j = 0; j < COUNT / 2; ++j) {
        const float lower = sums[j], upper = sums[j + COUNT / 2];
        const float received = __shfl_xor_sync(~0u, keeps_upper ? lower : upper, MASK);
        sums[j] = (keeps_upper ? upper : lower) + received;
      }
    }
    if constexpr (MASK > GROUP_LANES) add_and_spread<(COUNT + 1) / 2, MASK / 2>(sums);
  }

  __device__ __forceinline__ void publish(Owned& sums, float* results) const {
    constexpr int COPIES = GROUPS / OWNED;  // groups that end with the same sum
    add_and_spread(sums);
    if (group % COPIES == 0) results[first_owned + group / COPIES] = sums[0];
  }

  __device__ int key_of(int i, int j) const { return BY_KEY ? first_owned + j : summed_index(i); }
  __device__ int value_of(int i, int j) const {
    return BY_KEY ? summed_index(i) : range.first_owned + first_owned + j;
  }
  __device__ long long in_state(int i, int j) const {
    return range.in_state(key_of(i, j), value_of(i, j));
  }
  __device__ int in_span_state(int i, int j) const { return value_of(i, j) * HEAD + key_of(i, j); }

  __device__ bool crosses_border(int iteration) const {
    return iteration > 0 && (range.chunk_at(iteration) + BACKWARDS) % SPAN_CHUNKS == 0;
  }

  // Calls `use(i, j, entry)` with S before the block's first step, or else G after its last.
  template <bool GRADIENT, typename Use>
  __device__ __forceinline__ void read_outside(Use use) const {
    const bool has_neighbour = BY_KEY && (GRADIENT ? !range.ends_sequence : range.span > 0);
    const float* given = GRADIENT ? tensors.grad_last_state : tensors.first_state;
    if (has_neighbour) {
      const float* span_state = GRADIENT ? range.state_after(tensors.grad_span_states, range.span)
                                         : range.state_after(tensors.span_states, range.span - 1);
      EACH_ENTRY(i, j) use(i, j, span_state[in_span_state(i, j)]);
    } else if (given) {
      EACH_ENTRY(i, j) use(i, j, given[in_state(i, j)]);
    } else {
      EACH_ENTRY(i, j) use(i, j, 0.f);
    }
  }

  __device__ __forceinline__ void load_matrix() {
    read_outside<BACKWARDS>([&](int i, int j, float entry) { matrix[i][j] = entry; });
  }

  __device__ __forceinline__ void store_span_end() const {
    Owned sums = {};
    read_outside<true>([&](int i, int j, float grad) { sums[j] += matrix[i][j] * grad; });
    publish(sums, tensors.span_ends + range.in_span(0));
  }

  // At the border that the iteration has just crossed.
  __device__ __forceinline__ void store_span_state(int iteration) const {
    float* span_states = BACKWARDS ? tensors.grad_span_states : tensors.span_states;
    if (!span_states) return;
    const int earlier_chunk = range.chunk_at(BACKWARDS ? iteration : iteration - 1);
    float* span_state = range.state_after(span_states, earlier_chunk / SPAN_CHUNKS);
    EACH_ENTRY(i, j) span_state[in_span_state(i, j)] = matrix[i][j];
  }
};
