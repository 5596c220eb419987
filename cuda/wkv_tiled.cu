// WKV-5, 6 and 7 for heads of 64. The formulas are in rwkvtrain/ops/multihead_reference.py.
//
// Forward and backward are four passes of one shape. Each walks through time with a head's
// 64 x 64 matrix in registers: the state S, or its gradient G.
//
//   pass                 matrix  sums over  gives                        a block takes
//   by value, forwards   S       keys       y, sa, span states of S      WIDTH values, all of time
//   by value, backwards  G       keys       dv, d sa, span states of G   the same
//   by key, forwards     S       values     dr, d kk, terms              a head, SPAN steps
//   by key, backwards    G       values     dk, d kk_a, dw               the same
//
// A span state is the matrix at the border between two spans. The passes by key start from those,
// and so are parallel over time. At a sequence's two ends the matrix is an argument, or zeros, so
// none is stored there. As in RWKV-LM's kernel, sa = -kk S.
//
// The warps are specialised. Producers load a chunk of steps ahead into shared memory, and store
// the results of the chunk before. Consumers hold the matrix, and touch only shared memory.
//
// One build holds both directions of one `TiledBuild` of rwkvtrain/ops/wkv_tiles.py, which defines:
//   VERSION         5, 6 or 7
//   BY_KEY          1 or 0
//   SUMMED, OWNED   a consumer's tile: its entries along the side that is summed, and the other
//   WIDTH           a block's part of that other side
//   CONSUMER_UNROLL     steps in the body of the consumers' loop
//   SPAN            steps between span states
//   FORWARD_KERNEL, BACKWARD_KERNEL   the kernels' names
#include "wkv_producer.cuh"
#include "wkv_consumer.cuh"

template <bool BACKWARDS>
__device__ __forceinline__ void run_pass(LaunchRange launch, const Tensors& tensors) {
  __shared__ Staged staged[2];
  __shared__ Results results[2];
  const BlockRange<BACKWARDS> range(launch);
  if (range.steps <= 0) return;
  if (threadIdx.x < CONSUMERS) Consumer<BACKWARDS>(range, tensors).run(staged, results);
  else Producer<BACKWARDS>(range, tensors).run(staged, results);
}

#define PARAMETERS                                                                            \
  const float *params, Sequences inputs, Sequences grads, const float *first_state,           \
      const float *grad_last_state, float *end, float *y, const float *grad_y, float *sa,     \
      float *grad_sa, float *span_states, float *grad_span_states, float *terms,              \
      float *span_ends, float *grad_params
#define ARGUMENTS                                                                             \
  params, inputs, grads, first_state, grad_last_state, end, y, grad_y, sa, grad_sa,           \
      span_states, grad_span_states, terms, span_ends, grad_params

extern "C" __global__ void __launch_bounds__(CONSUMERS + HEAD, 2)
    FORWARD_KERNEL(LaunchRange launch, PARAMETERS) {
  run_pass<false>(launch, {ARGUMENTS});
}

extern "C" __global__ void __launch_bounds__(CONSUMERS + HEAD, 2)
    BACKWARD_KERNEL(LaunchRange launch, PARAMETERS) {
  run_pass<true>(launch, {ARGUMENTS});
}
