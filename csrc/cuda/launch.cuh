// Launching, and a block's shared memory.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <stdexcept>
#include <string>

#include "core/kernels.h"

#define LRN_BN_DEVICE __device__ __forceinline__

namespace lrn_bn::cuda {

constexpr int kWarp = 32;
constexpr unsigned kWholeWarp = 0xffffffffu;
constexpr int kBlock = 256;
// What a block may have without opting in to more.
constexpr size_t kSharedBytesLimit = 48 * 1024;

// Of the current device. Grids are sized by it, so the order of a sum differs between models of
// GPU.
int multiprocessors();

extern __shared__ __align__(32) unsigned char shared_bytes[];

template <class T>
LRN_BN_DEVICE T* shared_memory(size_t byte_offset = 0) {
  return reinterpret_cast<T*>(shared_bytes + byte_offset);
}

template <class T>
LRN_BN_HOST_DEVICE constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}

template <class T>
LRN_BN_HOST_DEVICE constexpr T larger(T a, T b) {
  return a < b ? b : a;
}

// Grids have one dimension: it holds 2^31 - 1 blocks, where the other two hold 65535.
struct Grid {
  int64_t blocks;
  int threads = kBlock;
  size_t shared_bytes = 0;
};

inline void check_launch(cudaError_t error) {
  if (error == cudaSuccess) return;
  // Loading a kernel takes memory too. The Python layer knows this failure by its first words.
  if (error == cudaErrorMemoryAllocation) {
    throw std::runtime_error("CUDA out of memory. torch_lrn_bn could not launch a kernel.");
  }
  std::string message = "torch_lrn_bn could not launch a CUDA kernel: ";
  message += cudaGetErrorString(error);
  if (error == cudaErrorNoKernelImageForDevice) {
    message += ". Rebuild it with this GPU's compute capability in TORCH_CUDA_ARCH_LIST";
  } else if (error == cudaErrorInsufficientDriver || error == cudaErrorUnsupportedPtxVersion) {
    message += ". Update the driver, or rebuild with a CUDA toolkit that is no newer than it";
  }
  throw std::runtime_error(message);
}

template <class... Parameters>
void launch(void (*kernel)(Parameters...), const Grid& grid, Context& context,
            const Parameters&... arguments) {
  if (grid.blocks > INT32_MAX) throw std::runtime_error("tensor too large for a CUDA grid");
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(static_cast<unsigned>(grid.blocks));
  config.blockDim = dim3(static_cast<unsigned>(grid.threads));
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = static_cast<cudaStream_t>(context.stream());
  check_launch(cudaLaunchKernelEx(&config, kernel, arguments...));
}

template <class T>
T* scratch(Context& context, int64_t count) {
  return static_cast<T*>(context.scratch(static_cast<size_t>(count) * sizeof(T)));
}

}  // namespace lrn_bn::cuda
