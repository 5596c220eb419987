// The residual addition, dropout, layer norm, token shift and SIZE mixes in one pass. The formulas
// are in rwkvtrain/ops/reference.py.
//
// A block takes a run of tokens. A thread takes four channels of each, and keeps their parameters
// and parameter gradients in registers. A model that is too wide for that is cut into SLABS, which
// the block takes in turn. With ALIGNED, the model is exactly WIDTH wide.
#include "dropout.cuh"
#include "packs.cuh"

constexpr float EPS = 1e-5f;
constexpr int PACK = 4, WARPS = THREADS / WARP;
constexpr int WEIGHT = 0, BIAS = 1, SHARES = 2, TABLE_ROWS = SHARES + SIZE;

// Blocks per SM. Left to choose (0), ptxas spills a few bytes at some widths to fit one more, so
// those builds ask for a number that leaves each thread 168 registers, if it can.
constexpr int ROOMY = THREADS > 192 ? 1 : 384 / THREADS;
constexpr int FORWARD_BLOCKS = SIZE > 3 ? ROOMY : 0;
constexpr int BACKWARD_BLOCKS = SIZE == 1 || (SIZE > 3 && THREADS > 192) ? ROOMY : 0;

struct Mixes {
  Element* at[6];
};

// A block's tokens are its rows 1 to `count`. Row 0 is the token before.
struct Run {
  long long batch, first;  // `first` is the index of row 0 among all tokens
  int count, channels;
  bool starts_text, ends_text;

  __device__ Run(Span span, int length) : channels(ALIGNED ? WIDTH : span.channels) {
    const int per_text = ceil_div(span.time, length), start = blockIdx.x % per_text * length;
    batch = blockIdx.x / per_text;
    first = batch * span.time + start - 1;
    count = min(length, span.time - start);
    starts_text = start == 0;
    ends_text = start + count == span.time;
  }

  // A row that does not exist is read from its neighbour, so that no load waits for a branch.
  __device__ int nearest(int row) const { return row == 0 ? starts_text : min(row, count); }
  __device__ int channel(int slab) const { return PACK * (slab * THREADS + threadIdx.x); }
  __device__ int channels_left(int slab) const {
    return ALIGNED && WIDTH == PACK * THREADS * SLABS ? PACK : channels - channel(slab);
  }
  __device__ long long at(int row, int slab) const {
    return (first + row) * channels + channel(slab);
  }
  __device__ long long in_state(int slab) const { return batch * channels + channel(slab); }
};

__device__ inline void load_table(float (&rows)[TABLE_ROWS][PACK], const float* table,
                                  const Run& run, int slab) {
  EACH(j, TABLE_ROWS)
    load(rows[j], table + j * run.channels + run.channel(slab), run.channels_left(slab));
}

__device__ inline float sum_of_warps(const float (&parts)[WARPS]) {
  float sum = 0.f;
  EACH(warp, WARPS) sum += parts[warp];
  return sum;
}

template <int N>
__device__ inline void sum_over_block(float (&x)[N], float (&board)[N][WARPS]) {
  EACH(i, N) {
    x[i] = lane_sum<WARP>(x[i]);
    if (threadIdx.x % WARP == 0) board[i][threadIdx.x / WARP] = x[i];
  }
  __syncthreads();  // warps' sums written
  EACH(i, N) x[i] = sum_of_warps(board[i]);
}

// `shift`, `update` and `seed` may be null. `new_stream` is null if the last two both are.
extern "C" __global__ void __launch_bounds__(THREADS, FORWARD_BLOCKS)
    mix_forward(Span span, const float* __restrict__ shift, const float* __restrict__ table,
                const float* __restrict__ stream, const Element* __restrict__ update,
                const unsigned* __restrict__ seed, unsigned drop_below, float kept_scale,
                float* __restrict__ new_stream, Mixes mixes, float* __restrict__ last,
                float* __restrict__ moments) {
  constexpr int ROWS = FORWARD_RUN + 1;
  __shared__ float boards[2][ROWS][WARPS];
  const Run run(span, FORWARD_RUN);
  const float per_channel = __fdividef(1.f, run.channels);

  float x[ROWS][SLABS][PACK];
  EACH(row, ROWS) EACH(slab, SLABS)
    load(x[row][slab], stream + run.at(run.nearest(row), slab), run.channels_left(slab));
  if (update) {
    EACH(row, ROWS) EACH(slab, SLABS) {
      float added[PACK];
      load(added, update + run.at(run.nearest(row), slab), run.channels_left(slab));
      EACH(i, PACK) x[row][slab][i] += added[i];
    }
  }
  if (seed) {
    const Mask mask = {*seed, drop_below, kept_scale};
    EACH(row, ROWS) EACH(slab, SLABS) EACH(i, PACK)
      x[row][slab][i] = mask.applied(x[row][slab][i], run.at(row, slab) + i);
  }
  if (new_stream) {
    EACH(row, ROWS) EACH(slab, SLABS) {
      if (row == 0 || row > run.count) continue;
      store(new_stream + run.at(row, slab), x[row][slab], run.channels_left(slab));
    }
  }

  float sums[ROWS] = {}, squares[ROWS] = {};
  EACH(row, ROWS) EACH(slab, SLABS) EACH(i, PACK) sums[row] += x[row][slab][i];
  sum_over_block(sums, boards[0]);
  EACH(row, ROWS) {
    const float mean = sums[row] * per_channel;
    if (threadIdx.x == 0 && row > 0 && row <= run.count) moments[2 * (run.first + row)] = mean;
    EACH(slab, SLABS) EACH(i, PACK) {
      float& centred = x[row][slab][i];
      centred = exists(i, run.channels_left(slab)) ? centred - mean : 0.f;
      squares[row] += centred * centred;
    }
  }
  sum_over_block(squares, boards[1]);
  float scales[ROWS];
  EACH(row, ROWS) {
    scales[row] = rsqrtf(squares[row] * per_channel + EPS);
    if (threadIdx.x == 0 && row > 0 && row <= run.count)
      moments[2 * (run.first + row) + 1] = scales[row];
  }

  EACH(slab, SLABS) {
    const int left = run.channels_left(slab);
    float p[TABLE_ROWS][PACK], before[PACK];
    load_table(p, table, run, slab);
    EACH(i, PACK) before[i] = x[0][slab][i] * scales[0] * p[WEIGHT][i] + p[BIAS][i];
    if (run.starts_text) load_optional(before, shift, run.in_state(slab), left);
    EACH(row, ROWS) {
      if (row == 0 || row > run.count) continue;
      float normed[PACK], mix[PACK];
      EACH(i, PACK) normed[i] = x[row][slab][i] * scales[row] * p[WEIGHT][i] + p[BIAS][i];
      EACH(j, SIZE) {
        EACH(i, PACK) mix[i] = before[i] + (normed[i] - before[i]) * p[SHARES + j][i];
        store(mixes.at[j] + run.at(row, slab), mix, left);
      }
      EACH(i, PACK) before[i] = normed[i];
    }
    if (run.ends_text) store(last + run.in_state(slab), before, left);
  }
}

// One token's channels before the norm's weight and bias, loaded a while before they are used.
struct Token {
  float x[PACK], mean, scale;

  __device__ void fetch(const float* stream, const float* moments, const Run& run, int row,
                        int slab) {
    load(x, stream + run.at(row, slab), run.channels_left(slab));
    mean = moments[2 * (run.first + row)];
    scale = moments[2 * (run.first + row) + 1];
  }

  __device__ float unit(int i) const { return (x[i] - mean) * scale; }
};

// `stream` is what forward normalised. `grad_table` gets one table per block, which the caller adds
// up. `shift`, `seed`, `grad_shift`, `grad_update` and every incoming gradient may be null.
extern "C" __global__ void __launch_bounds__(THREADS, BACKWARD_BLOCKS)
    mix_backward(Span span, const float* __restrict__ shift, const float* __restrict__ table,
                 const float* __restrict__ stream, const float* __restrict__ moments,
                 const unsigned* __restrict__ seed, unsigned drop_below, float kept_scale,
                 const float* __restrict__ grad_stream, Mixes grads,
                 const float* __restrict__ grad_last, float* __restrict__ grad_shift,
                 float* __restrict__ grad_table, float* __restrict__ grad_input,
                 Element* __restrict__ grad_update) {
  // For each token and warp: the sum of the unit's gradient, and of that times the unit.
  __shared__ float offsets[MIX_ROWS][WARPS], slopes[MIX_ROWS][WARPS];
  const Run run(span, MIX_ROWS);
  const float per_channel = __fdividef(1.f, run.channels);
  const Mask mask = {seed ? *seed : 0, drop_below, kept_scale};

  // Needs the token's sums over all warps and slabs.
  const auto finish = [&](int row, int slab, const float (&unit)[PACK], float scale,
                          const float (&grad_unit)[PACK], float (&grad)[PACK]) {
    const float offset = sum_of_warps(offsets[row - 1]), slope = sum_of_warps(slopes[row - 1]);
    const long long at = run.at(row, slab);
    EACH(i, PACK) grad[i] += scale * (grad_unit[i] - (offset + unit[i] * slope) * per_channel);
    if (seed) {
      EACH(i, PACK) grad[i] = mask.applied(grad[i], at + i);
    }
    store(grad_input + at, grad, run.channels_left(slab));
    if (grad_update) store(grad_update + at, grad, run.channels_left(slab));
  };

#pragma unroll 1
  for (int slab = 0; slab < SLABS; ++slab) {
    const int left = run.channels_left(slab);
    float p[TABLE_ROWS][PACK], grad_p[TABLE_ROWS][PACK] = {}, from_next[PACK] = {};
    load_table(p, table, run, slab);
    if (run.ends_text) {
      load_optional(from_next, grad_last, run.in_state(slab), left);
    } else {
      EACH(j, SIZE) {
        float g[PACK];
        load_optional(g, grads.at[j], run.at(run.count + 1, slab), left);
        EACH(i, PACK) from_next[i] += g[i] * (1.f - p[SHARES + j][i]);
      }
    }

    Token before;
    Pack<Element, PACK> grad_mixes[SIZE];
    const auto fetch = [&](int row) {
      EACH(j, SIZE)
        grad_mixes[j] = read_pack<PACK>(grads.at[j] + run.at(row, slab), grads.at[j] ? left : 0);
      before.fetch(stream, moments, run, max(row - 1, int(run.starts_text)), slab);
    };
    Token last;
    last.fetch(stream, moments, run, run.count, slab);
    fetch(run.count);
    float unit[PACK], scale = last.scale;
    EACH(i, PACK) unit[i] = last.unit(i);

#pragma unroll 1
    for (int row = run.count; row > 0; --row) {
      float passed[PACK], unit_before[PACK], change[PACK];
      if (SLABS == 1) load_optional(passed, grad_stream, run.at(row, slab), left);
      const float scale_before = before.scale;
      EACH(i, PACK) {
        unit_before[i] = before.unit(i);
        change[i] = (unit[i] - unit_before[i]) * p[WEIGHT][i];
      }
      if (row == 1 && run.starts_text) {
        load_optional(change, shift, run.in_state(slab), left);
        EACH(i, PACK) change[i] = unit[i] * p[WEIGHT][i] + p[BIAS][i] - change[i];
      }

      float own[PACK] = {}, whole[PACK] = {};
      EACH(j, SIZE) {
        float g[PACK];
        unpack(g, grad_mixes[j]);
        EACH(i, PACK) {
          grad_p[SHARES + j][i] += g[i] * change[i];
          own[i] += g[i] * p[SHARES + j][i];
          whole[i] += g[i];
        }
      }
      float grad_unit[PACK], offset = 0.f, slope = 0.f;
      EACH(i, PACK) {
        const float grad_normed = own[i] + from_next[i];
        from_next[i] = whole[i] - own[i];
        grad_p[WEIGHT][i] += grad_normed * unit[i];
        grad_p[BIAS][i] += grad_normed;
        grad_unit[i] = grad_normed * p[WEIGHT][i];
        offset += grad_unit[i];
        slope += grad_unit[i] * unit[i];
      }
      if (row > 1) fetch(row - 1);  // in flight during the sums

      offset = lane_sum<WARP>(offset);
      slope = lane_sum<WARP>(slope);
      if (threadIdx.x % WARP == 0) {
        const int warp = threadIdx.x / WARP;
        offsets[row - 1][warp] = slab == 0 ? offset : offsets[row - 1][warp] + offset;
        slopes[row - 1][warp] = slab == 0 ? slope : slopes[row - 1][warp] + slope;
      }
      if (SLABS == 1) {
        __syncthreads();  // token's sums written
        finish(row, slab, unit, scale, grad_unit, passed);
      } else {
        store(grad_input + run.at(row, slab), grad_unit, left);  // until the sums are known
      }
      EACH(i, PACK) unit[i] = unit_before[i];
      scale = scale_before;
    }

    if (run.starts_text && grad_shift) store(grad_shift + run.in_state(slab), from_next, left);
    float* my_table = grad_table + (long long)blockIdx.x * TABLE_ROWS * run.channels;
    EACH(j, TABLE_ROWS) store(my_table + j * run.channels + run.channel(slab), grad_p[j], left);
  }
  if (SLABS == 1) return;

  __syncthreads();  // all slabs' sums written
#pragma unroll 1
  for (int slab = 0; slab < SLABS; ++slab) {
#pragma unroll 2
    for (int row = run.count; row > 0; --row) {
      Token token;
      float unit[PACK], grad_unit[PACK], passed[PACK];
      token.fetch(stream, moments, run, row, slab);
      load(grad_unit, grad_input + run.at(row, slab), run.channels_left(slab));
      load_optional(passed, grad_stream, run.at(row, slab), run.channels_left(slab));
      EACH(i, PACK) unit[i] = token.unit(i);
      finish(row, slab, unit, token.scale, grad_unit, passed);
    }
  }
}
