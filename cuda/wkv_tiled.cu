// WKV-5, 6 and 7 for heads of 64. The formulas are in rwkvtrain/ops/head_reference.py.
//
// Forward and backward are four passes of one shape. Each walks through time with a head's
// 64 x 64 matrix in registers: the state S, or its gradient G.
//
//   pass                 matrix  sums over  gives                      a block takes
//   by value, forwards   S       keys       y, erased, anchors of S    WIDTH values, all of time
//   by value, backwards  G       keys       dv, d erased, anchors of G the same
//   by key, forwards     S       values     dr, d unit, terms          a head, SPAN steps
//   by key, backwards    G       values     dk, d erasing, d change    the same
//
// An anchor is the matrix at the border of a span. The passes by key start from them, and so are
// parallel over time.
//
// A block has two kinds of thread. Stagers load a chunk of steps ahead and store the results of
// the chunk before. Walkers hold the matrix, and in between touch only shared memory.
//
// One build holds both directions of one `Passes` of rwkvtrain/ops/wkv_tiles.py, which defines:
//   VERSION         5, 6 or 7
//   BY_KEY          1 or 0
//   SUMMED, OWNED   a walker's tile: its entries along the side that is summed, and the other
//   WIDTH           a block's share of that other side
//   WALK_UNROLL     steps in the body of the walkers' loop
//   SPAN            steps between anchors
//   FORWARD_KERNEL, BACKWARD_KERNEL   the kernels' names
#include "wkv_stager.cuh"
#include "wkv_walker.cuh"

template <bool BACKWARDS>
__device__ __forceinline__ void run_pass(Span span, const Tensors& tensors) {
  __shared__ Staged staged[2];
  __shared__ Results results[2];
  const Route<BACKWARDS> route(span);
  if (threadIdx.x < WALKERS) Walker<BACKWARDS>(route, tensors).run(staged, results);
  else Stager<BACKWARDS>(route, tensors).run(staged, results);
}

#define PARAMETERS                                                                            \
  const float *table, Sequences inputs, Sequences grads, const float *start, float *end,      \
      float *y, const float *grad_y, float *erased, float *grad_erased, float *anchors,       \
      float *grad_anchors, float *terms, float *span_ends, float *grad_table
#define ARGUMENTS                                                                             \
  table, inputs, grads, start, end, y, grad_y, erased, grad_erased, anchors, grad_anchors,    \
      terms, span_ends, grad_table

extern "C" __global__ void __launch_bounds__(WALKERS + HEAD, 2)
    FORWARD_KERNEL(Span span, PARAMETERS) {
  run_pass<false>(span, {ARGUMENTS});
}

extern "C" __global__ void __launch_bounds__(WALKERS + HEAD, 2)
    BACKWARD_KERNEL(Span span, PARAMETERS) {
  run_pass<true>(span, {ARGUMENTS});
}
