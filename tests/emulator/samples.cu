// Small kernels for the emulator's own tests. Each runs as one block of 64 threads.
#ifndef BLOCK_BARRIER
#define BLOCK_BARRIER() asm volatile("barrier.sync 0;" ::: "memory")
#endif
#define KERNEL(name) extern "C" __global__ void name(const float* in, float* out, int operand)

KERNEL(shuffles) {
  const float mine = in[threadIdx.x];
  const int width = operand;
  out[threadIdx.x] = __shfl_sync(~0u, mine, 11, width);
  out[64 + threadIdx.x] = __shfl_up_sync(~0u, mine, 3, width);
  out[128 + threadIdx.x] = __shfl_down_sync(~0u, mine, 3, width);
  out[192 + threadIdx.x] = __shfl_xor_sync(~0u, mine, 5, width);
}

// The lanes below `operand` shuffle, under a mask that names sixteen.
KERNEL(half_warp) {
  if (threadIdx.x % 32 < operand) out[threadIdx.x] = __shfl_down_sync(0xffffu, in[threadIdx.x], 1);
}

KERNEL(block_sum) {
  __shared__ float sums[2];
  float sum = in[threadIdx.x];
  for (int mask = 16; mask; mask /= 2) sum += __shfl_xor_sync(~0u, sum, mask);
  if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = sum;
  const float own = __shfl_sync(~0u, sum, 0);
  if (operand) __syncthreads();
  out[threadIdx.x] = own + sums[1 - threadIdx.x / 32];
}

KERNEL(through_shared_memory) {
  __shared__ float board[64];
  board[threadIdx.x] = in[threadIdx.x];
  if (operand) __syncwarp();
  out[threadIdx.x] = board[threadIdx.x ^ 1];
}

// One warp hands its values to the other. Only operand 0 is right.
KERNEL(hand_over) {
  __shared__ float board[32];
  if (threadIdx.x < 32) {
    board[threadIdx.x] = in[threadIdx.x];
    if (operand == 1) __syncthreads();
    else BLOCK_BARRIER();
  } else {
    if (operand == 1) __syncthreads();
    else if (operand == 0) BLOCK_BARRIER();
    out[threadIdx.x - 32] = board[threadIdx.x - 32];
  }
}

// A positive operand moves the load by that many floats, and a negative one the store.
template <typename Vector>
__device__ void copy(const float* in, float* out, int operand) {
  const Vector loaded = reinterpret_cast<const Vector*>(in + max(operand, 0))[threadIdx.x];
  reinterpret_cast<Vector*>(out + max(-operand, 0))[threadIdx.x] = loaded;
}

KERNEL(copy_float2) { copy<float2>(in, out, operand); }
KERNEL(copy_float4) { copy<float4>(in, out, operand); }
KERNEL(copy_uint2) { copy<uint2>(in, out, operand); }
KERNEL(copy_uint4) { copy<uint4>(in, out, operand); }
