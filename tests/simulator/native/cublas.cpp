// cuBLAS, whose products are only counted. Functions leave out the arguments that they ignore.
#include "device.h"

namespace {

constexpr int EXECUTION_FAILED = 13;

struct Handle {
  void* stream = nullptr;
};

int multiply(void* stream) { return launch(stream, "matrix product") ? EXECUTION_FAILED : 0; }

}  // namespace

#define SUCCEEDS(name) \
  int name() { return 0; }
#define MULTIPLIES(name) \
  int name(Handle* handle) { return multiply(handle->stream); }
#define CREATES(name)       \
  int name(void** handle) { \
    *handle = handle;       \
    return 0;               \
  }
#define ANSWERS_ZERO(name)       \
  int name(Handle*, int* mode) { \
    *mode = 0;                   \
    return 0;                    \
  }

extern "C" {

int cublasCreate_v2(Handle** handle) {
  *handle = new Handle;
  return 0;
}

int cublasSetStream_v2(Handle* handle, void* stream) {
  handle->stream = stream;
  return 0;
}

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*,
                                   int* algorithms) {
  *algorithms = 1;
  return 0;
}

int cublasLtMatmul(void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*,
                   void*, void*, void*, size_t, void* stream) {
  return multiply(stream);
}

MULTIPLIES(cublasSdot_v2)
MULTIPLIES(cublasDdot_v2)
MULTIPLIES(cublasDotEx)
MULTIPLIES(cublasSgemv_v2)
MULTIPLIES(cublasDgemv_v2)
MULTIPLIES(cublasSgemm_v2)
MULTIPLIES(cublasDgemm_v2)
MULTIPLIES(cublasGemmEx)
MULTIPLIES(cublasSgemmStridedBatched)
MULTIPLIES(cublasDgemmStridedBatched)
MULTIPLIES(cublasGemmStridedBatchedEx)

ANSWERS_ZERO(cublasGetPointerMode_v2)
ANSWERS_ZERO(cublasGetMathMode)

CREATES(cublasLtMatmulDescCreate)
CREATES(cublasLtMatmulPreferenceCreate)
CREATES(cublasLtMatrixLayoutCreate)

SUCCEEDS(cublasDestroy_v2)
SUCCEEDS(cublasSetWorkspace_v2)
SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cublasSetPointerMode_v2)
SUCCEEDS(cublasLtMatmulDescSetAttribute)
SUCCEEDS(cublasLtMatmulDescDestroy)
SUCCEEDS(cublasLtMatmulPreferenceSetAttribute)
SUCCEEDS(cublasLtMatmulPreferenceDestroy)
SUCCEEDS(cublasLtMatrixLayoutSetAttribute)
SUCCEEDS(cublasLtMatrixLayoutDestroy)
}
