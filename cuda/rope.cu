// Rotary position embedding, for heads of SIZE channels. The formula is in
// rwkvtrain/ops/reference.py.
//
// A block takes one token. A thread rotates pairs of channels that lie half a head apart.
#include "common.cuh"

constexpr int HALF = SIZE / 2;

// `cos` and `sin` are shaped (table_rows, SIZE). They repeat if the batch has more tokens.
template <bool TRANSPOSED>
__device__ inline void rotate(LaunchRange launch, const Element* __restrict__ input,
                              const float* __restrict__ cos, const float* __restrict__ sin,
                              int table_rows, Element* __restrict__ output) {
  const long long token = (long long)blockIdx.x * launch.channels;
  const long long angles = (long long)(blockIdx.x % table_rows) * SIZE;
#pragma unroll 4
  for (int pair = threadIdx.x; pair < launch.channels / 2; pair += THREADS) {
    const long long at = token + pair / HALF * SIZE + pair % HALF, angle = angles + pair % HALF;
    const float x1 = to_float(input[at]), x2 = to_float(input[at + HALF]);
    const float from_x2 = TRANSPOSED ? sin[angle + HALF] : -sin[angle];
    const float from_x1 = TRANSPOSED ? -sin[angle] : sin[angle + HALF];
    output[at] = to_element(x1 * cos[angle] + x2 * from_x2);
    output[at + HALF] = to_element(x2 * cos[angle + HALF] + x1 * from_x1);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    rope_forward(LaunchRange launch, const Element* input, const float* cos, const float* sin,
                 int table_rows, Element* output) {
  rotate<false>(launch, input, cos, sin, table_rows, output);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    rope_backward(LaunchRange launch, const Element* grad_output, const float* cos,
                  const float* sin, int table_rows, Element* grad_input) {
  rotate<true>(launch, grad_output, cos, sin, table_rows, grad_input);
}
