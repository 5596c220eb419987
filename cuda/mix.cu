// Layer norm, token shift and SIZE mixes in one pass. The formulas are in
// rwkvtrain/ops/reference.py.
//
// A block takes MIX_ROWS tokens. Each thread walks down the tokens of every THREADS-th channel, so
// a warp reads neighbouring channels. Sums over a token's channels go through shared memory, and
// the later passes find the block's tokens in the cache.
#include "common.cuh"

constexpr float EPS = 1e-5f;
constexpr int ROWS = MIX_ROWS + 1;  // row 0 is the token before the block's own

struct Mixes {
  Element* at[6];
};

struct Tokens {
  long long batch, first;  // `first` is the index of row 0 among all tokens
  int start, count, channels;
  bool ends_text;

  __device__ explicit Tokens(Span span) : channels(span.channels) {
    const int per_row = ceil_div(span.time, MIX_ROWS);
    batch = blockIdx.x / per_row;
    start = blockIdx.x % per_row * MIX_ROWS;
    count = min(MIX_ROWS, span.time - start);
    ends_text = start + count == span.time;
    first = batch * span.time + start - 1;
  }

  __device__ bool has(int row) const { return row ? row <= count : start > 0; }
  // A tensor from row 0 on. Offsets within it fit 32 bits, which saves many registers.
  template <typename T>
  __device__ T* part_of(T* tensor) const {
    return tensor + first * channels;
  }
  __device__ int at(int row, int channel) const { return row * channels + channel; }
};

// One channel of the block's tokens, in the form that load_steps takes.
struct Column {
  Tokens tokens;
  int channel;

  __device__ bool has(int row) const { return tokens.has(row); }
  __device__ int at(int row) const { return tokens.at(row, channel); }
};

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    mix_forward(Span span, const float* __restrict__ shift, const float* __restrict__ table,
                const float* __restrict__ stream, Mixes mixes, float* __restrict__ last,
                float* __restrict__ moments) {
  __shared__ float parts[ROWS][THREADS + 1], sums[ROWS], squares[ROWS], means[ROWS], scales[ROWS];
  const Tokens tokens(span);
  const int channels = span.channels, me = threadIdx.x;
  stream = tokens.part_of(stream);
  float x[ROWS], mine[ROWS] = {};
#pragma unroll 1
  for (int c = me; c < channels; c += THREADS) {
    load_steps(x, stream, Column{tokens, c}, 0);
#pragma unroll
    for (int row = 0; row < ROWS; ++row) mine[row] += x[row];
  }
#pragma unroll
  for (int row = 0; row < ROWS; ++row) parts[row][me] = mine[row], mine[row] = 0.f;
  add_over_block(parts, sums);
  const float per_channel = __fdividef(1.f, channels);
#pragma unroll 1
  for (int c = me; c < channels; c += THREADS) {
    load_steps(x, stream, Column{tokens, c}, 0);
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      const float centred = x[row] - sums[row] * per_channel;
      mine[row] += centred * centred;
    }
  }
#pragma unroll
  for (int row = 0; row < ROWS; ++row) parts[row][me] = mine[row];
  add_over_block(parts, squares);
  if (me < ROWS) {
    means[me] = sums[me] * per_channel;
    scales[me] = rsqrtf(squares[me] * per_channel + EPS);
    if (me > 0 && tokens.has(me)) {
      moments[2 * (tokens.first + me)] = means[me];
      moments[2 * (tokens.first + me) + 1] = scales[me];
    }
  }
  __syncthreads();  // moments written

#pragma unroll 1
  for (int c = me; c < channels; c += THREADS) {
    load_steps(x, stream, Column{tokens, c}, 0);
    const float weight = table[c], bias = table[channels + c];
    float share[SIZE];
#pragma unroll
    for (int j = 0; j < SIZE; ++j) share[j] = table[(2 + j) * channels + c];
    float before = tokens.has(0) ? (x[0] - means[0]) * scales[0] * weight + bias
                                 : shift[tokens.batch * channels + c];
#pragma unroll
    for (int row = 1; row < ROWS; ++row) {
      if (!tokens.has(row)) continue;
      const float normed = (x[row] - means[row]) * scales[row] * weight + bias;
#pragma unroll
      for (int j = 0; j < SIZE; ++j)
        tokens.part_of(mixes.at[j])[tokens.at(row, c)] =
            narrow(before + (normed - before) * share[j]);
      before = normed;
    }
    if (tokens.ends_text) last[tokens.batch * channels + c] = before;
  }
}

// `grad_table` gets one table per block, which the caller adds up.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
    mix_backward(Span span, const float* __restrict__ shift, const float* __restrict__ table,
                 const float* __restrict__ stream, const float* __restrict__ moments,
                 const float* __restrict__ grad_stream, Mixes grads,
                 const float* __restrict__ grad_last, float* __restrict__ grad_shift,
                 float* __restrict__ grad_table, float* __restrict__ grad_input) {
  __shared__ float parts[2 * MIX_ROWS][THREADS + 1], totals[2 * MIX_ROWS];
  __shared__ volatile float means[ROWS], scales[ROWS];  // or they would be held in registers
  const Tokens tokens(span);
  const int channels = span.channels, me = threadIdx.x;
  stream = tokens.part_of(stream), grad_stream = tokens.part_of(grad_stream);
  grad_input = tokens.part_of(grad_input);
  if (me < ROWS) {
    means[me] = tokens.has(me) ? moments[2 * (tokens.first + me)] : 0.f;
    scales[me] = tokens.has(me) ? moments[2 * (tokens.first + me) + 1] : 0.f;
  }
  __syncthreads();  // moments read

#pragma unroll
  for (int i = 0; i < 2 * MIX_ROWS; ++i) parts[i][me] = 0.f;
  float* my_table = grad_table + (long long)blockIdx.x * (2 + SIZE) * channels;
#pragma unroll 1
  for (int c = me; c < channels; c += THREADS) {
    const Column column = {tokens, c};
    const long long in_state = tokens.batch * channels + c;
    const float weight = table[c], bias = table[channels + c];
    float unit[ROWS], grad_normed[ROWS] = {};
    load_steps(unit, stream, column, 0);
#pragma unroll
    for (int row = 0; row < ROWS; ++row) unit[row] = (unit[row] - means[row]) * scales[row];
    const float first = tokens.has(0) ? unit[0] * weight + bias : shift[in_state];

    float from_next = tokens.ends_text ? grad_last[in_state] : 0.f;
#pragma unroll 1
    for (int j = 0; j < SIZE; ++j) {
      const Element* grad = grads.at[0];
#pragma unroll
      for (int other = 1; other < SIZE; ++other)  // a variable index would need a stack
        if (j == other) grad = grads.at[other];
      grad = tokens.part_of(grad);
      const float share = table[(2 + j) * channels + c];
      float g[MIX_ROWS], before = first, grad_share = 0.f;
      load_steps(g, grad, column, 1);
      if (!tokens.ends_text) from_next += (1.f - share) * widen(grad[column.at(ROWS)]);
#pragma unroll
      for (int row = 1; row < ROWS; ++row) {
        const float normed = unit[row] * weight + bias;
        grad_share += g[row - 1] * (normed - before);
        grad_normed[row] += g[row - 1] * share;
        grad_normed[row - 1] += g[row - 1] * (1.f - share);
        before = normed;
      }
      my_table[(2 + j) * channels + c] = grad_share;
    }
    if (!tokens.has(0)) grad_shift[in_state] = grad_normed[0];

    float grad_weight = 0.f, grad_bias = 0.f;
#pragma unroll
    for (int row = 1; row < ROWS; ++row) {
      if (!tokens.has(row)) continue;
      const float g = grad_normed[row] + (row == tokens.count ? from_next : 0.f);
      grad_weight += g * unit[row];
      grad_bias += g;
      grad_input[column.at(row)] = g * weight;  // completed below, once the sums are known
      parts[2 * row - 2][me] += g * weight;
      parts[2 * row - 1][me] += g * weight * unit[row];
    }
    my_table[c] = grad_weight;
    my_table[channels + c] = grad_bias;
  }
  add_over_block(parts, totals);

  const float per_channel = __fdividef(1.f, channels);
#pragma unroll 1
  for (int c = me; c < channels; c += THREADS) {
    const Column column = {tokens, c};
    float x[MIX_ROWS], direct[MIX_ROWS], passed[MIX_ROWS];
    load_steps(x, stream, column, 1);
    load_steps(direct, grad_input, column, 1);
    load_steps(passed, grad_stream, column, 1);
#pragma unroll
    for (int i = 0; i < MIX_ROWS; ++i) {
      if (!tokens.has(i + 1)) continue;
      const float unit = (x[i] - means[i + 1]) * scales[i + 1];
      const float through_moments = (totals[2 * i] + unit * totals[2 * i + 1]) * per_channel;
      grad_input[column.at(i + 1)] = passed[i] + scales[i + 1] * (direct[i] - through_moments);
    }
  }
}
