// What the kernels and the ops need to know of the current device.
#include "cuda/launch.cuh"

namespace lrn_bn {

int cuda::multiprocessors() {
  int device = 0, count = 0;
  check_launch(cudaGetDevice(&device));
  check_launch(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device));
  return count;
}

// A kernel's fault stays with the context, and any call that needs the context reports it.
const char* entries::device_fault() {
  size_t free_bytes = 0, total_bytes = 0;
  const cudaError_t error = cudaMemGetInfo(&free_bytes, &total_bytes);
  const bool is_healthy = error == cudaSuccess || error == cudaErrorMemoryAllocation;
  return is_healthy ? nullptr : cudaGetErrorString(error);
}

}  // namespace lrn_bn
