// Selects the CUDA context for a launch, without linking to the driver library.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

namespace nvfp4 {

// Returns the driver's function of this name, or null if it has none.
template <class Function>
Function* driver_function(const char* name) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault);
#else
  cudaGetDriverEntryPoint(name, &function, cudaEnableDefault);
#endif
  return reinterpret_cast<Function*>(function);
}

// Returns an id that no other context of this process has, or 0 if no context is current.
inline unsigned long long current_context_id() {
  static const auto get_id =
      driver_function<CUresult(CUcontext, unsigned long long*)>("cuCtxGetId");
  unsigned long long id = 0;
  return get_id && get_id(nullptr, &id) == CUDA_SUCCESS ? id : 0;
}

// Keeps the thread's context if it is on `device`: it may be a green context, which cudaSetDevice
// would replace. Otherwise the device's primary context stands in until the end of the scope.
class OnDevice {
 public:
  explicit OnDevice(int device) {
    const Driver& cu = driver();
    if (!cu.get_device || !cu.get_context || !cu.set_context) {
      error_ = cudaErrorInsufficientDriver;
    } else if (CUdevice current; cu.get_device(&current) != CUDA_SUCCESS || current != device) {
      switched_ = cu.get_context(&previous_) == CUDA_SUCCESS;
      error_ = cudaSetDevice(device);
    }
  }
  OnDevice(const OnDevice&) = delete;
  ~OnDevice() {
    if (switched_) driver().set_context(previous_);
  }

  cudaError_t error() const { return error_; }

 private:
  struct Driver {
    CUresult (*get_device)(CUdevice*) = driver_function<CUresult(CUdevice*)>("cuCtxGetDevice");
    CUresult (*get_context)(CUcontext*) = driver_function<CUresult(CUcontext*)>("cuCtxGetCurrent");
    CUresult (*set_context)(CUcontext) = driver_function<CUresult(CUcontext)>("cuCtxSetCurrent");
  };
  static const Driver& driver() {
    static const Driver functions;
    return functions;
  }

  CUcontext previous_ = nullptr;
  bool switched_ = false;
  cudaError_t error_ = cudaSuccess;
};

}  // namespace nvfp4
