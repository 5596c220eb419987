// A stand-in for libcuda.so.1. It enforces the real driver's rules, and runs each real cubin's
// g++-built twin, which the tests register beforehand.
#include <cuda.h>
#include <dlfcn.h>

#include <cstring>
#include <string>
#include <vector>

namespace {

struct Module {
  std::string image;
  void* twin;
};

using Kernel = int (*)(unsigned blocks, unsigned x, unsigned y, void** arguments, int order);

std::vector<Module*> modules;
thread_local std::vector<CUcontext> contexts;
char primary_context;
bool initialised;
int architecture = 70, processors = 80, order, launches;

CUresult init(unsigned) {
  initialised = true;
  return CUDA_SUCCESS;
}

CUresult device_get(CUdevice* device, int ordinal) {
  *device = ordinal;
  return !initialised ? CUDA_ERROR_NOT_INITIALIZED : ordinal ? CUDA_ERROR_INVALID_DEVICE : CUDA_SUCCESS;
}

CUresult device_attribute(int* value, CUdevice_attribute attribute, CUdevice) {
  if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) *value = architecture / 10;
  else if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) *value = architecture % 10;
  else if (attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) *value = processors;
  else return CUDA_ERROR_INVALID_VALUE;
  return CUDA_SUCCESS;
}

CUresult retain_primary(CUcontext* context, CUdevice) {
  *context = reinterpret_cast<CUcontext>(&primary_context);
  return CUDA_SUCCESS;
}

CUresult push_context(CUcontext context) {
  if (context != reinterpret_cast<CUcontext>(&primary_context)) return CUDA_ERROR_INVALID_CONTEXT;
  contexts.push_back(context);
  return CUDA_SUCCESS;
}

CUresult pop_context(CUcontext* context) {
  if (contexts.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  *context = contexts.back();
  contexts.pop_back();
  return CUDA_SUCCESS;
}

CUresult load_module(CUmodule* handle, const void* image) {
  if (contexts.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  // Only the latest can be meant, and comparing with a longer one would read past the image.
  if (modules.empty() || std::memcmp(image, modules.back()->image.data(), modules.back()->image.size()))
    return CUDA_ERROR_INVALID_IMAGE;
  *handle = reinterpret_cast<CUmodule>(modules.back());
  return CUDA_SUCCESS;
}

CUresult get_function(CUfunction* function, CUmodule handle, const char* name) {
  if (contexts.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  const Module& module = *reinterpret_cast<Module*>(handle);
  if (module.image.find(std::string(".text.") + name + '\0') == std::string::npos)
    return CUDA_ERROR_NOT_FOUND;
  *function = static_cast<CUfunction>(dlsym(module.twin, (std::string("emulate_") + name).c_str()));
  return *function ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult launch(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned x,
                unsigned y, unsigned z, unsigned shared_bytes, CUstream, void** arguments,
                void** extra) {
  if (contexts.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  if (!grid_x || grid_x >> 31 || !x || !y || x * y > 1024 || !arguments || extra)
    return CUDA_ERROR_INVALID_VALUE;
  if (grid_y != 1 || grid_z != 1 || z != 1 || shared_bytes) return CUDA_ERROR_NOT_SUPPORTED;
  ++launches;
  const int failure = reinterpret_cast<Kernel>(function)(grid_x, x, y, arguments, order);
  return !failure ? CUDA_SUCCESS : failure == 1 ? CUDA_ERROR_INVALID_VALUE : CUDA_ERROR_LAUNCH_FAILED;
}

CUresult driver_version(int* version) {
  *version = CUDA_VERSION;
  return CUDA_SUCCESS;
}

// The cast fails to compile unless the stand-in has the type that NVIDIA's header declares.
#define ENTRY(name, function) {#name, reinterpret_cast<void*>(static_cast<decltype(&name)>(function))}

const struct {
  const char* name;
  void* function;
} entries[] = {
    ENTRY(cuInit, init),
    ENTRY(cuDriverGetVersion, driver_version),
    ENTRY(cuDeviceGet, device_get),
    ENTRY(cuDeviceGetAttribute, device_attribute),
    ENTRY(cuDevicePrimaryCtxRetain, retain_primary),
    ENTRY(cuCtxPushCurrent, push_context),
    ENTRY(cuCtxPopCurrent, pop_context),
    ENTRY(cuModuleLoadData, load_module),
    ENTRY(cuModuleGetFunction, get_function),
    ENTRY(cuLaunchKernel, launch),
};

}  // namespace

extern "C" {

CUresult cuGetProcAddress_v2(const char* name, void** function, int, cuuint64_t,
                             CUdriverProcAddressQueryResult*) {
  *function = nullptr;
  for (const auto& entry : entries)
    if (!std::strcmp(name, entry.name)) *function = entry.function;
  return CUDA_SUCCESS;
}

int emulator_register(const char* image, int size, const char* twin) {
  modules.push_back(new Module{std::string(image, size), dlopen(twin, RTLD_NOW | RTLD_LOCAL)});
  return modules.back()->twin != nullptr;
}

void emulator_set_architecture(int value) { architecture = value; }
void emulator_set_order(int value) { order = value; }
int emulator_launches() { return launches; }
int emulator_open_contexts() { return contexts.size(); }
}
