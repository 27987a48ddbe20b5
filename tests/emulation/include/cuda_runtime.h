// The part of CUDA that the kernels use, for a host compiler. runtime/ implements it.
#pragma once

#include <math.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// Only dynamic shared memory is modelled. On a local variable, this attribute does not compile.
#define __shared__ __attribute__((weak))

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

enum cudaError_t {
  cudaSuccess,
  cudaErrorMemoryAllocation,
  cudaErrorInsufficientDriver,
  cudaErrorNoKernelImageForDevice,
  cudaErrorUnsupportedPtxVersion,
  cudaErrorLaunchFailure,
};

using cudaStream_t = struct CUstream_st*;

struct cudaLaunchConfig_t {
  dim3 gridDim;
  dim3 blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount = 16 };

cudaError_t cudaGetDevice(int* device);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);
cudaError_t cudaMemGetInfo(size_t* free_bytes, size_t* total_bytes);

// What the emulation found wrong with this thread's last launch.
const char* cudaGetErrorString(cudaError_t error);

namespace emulation {

// A place in the source.
struct Site {
  const char* file;
  int line;

  static Site here(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
    return {file, line};
  }
};

constexpr int kBallot = -1;

cudaError_t run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& kernel);
// Returns whether any thread of the block voted.
bool barrier(Site site, bool vote = false);
int lane();
// Waits for the lanes of `mask`. Returns the value of lane `source`, or with kBallot one bit for
// each lane whose value is not zero.
uint64_t exchange(unsigned mask, uint64_t value, int source, Site site);

// A source outside the warp means the caller's own value.
template <class T>
T shuffle(unsigned mask, T value, int source, Site site) {
  static_assert(sizeof(T) <= sizeof(uint64_t));
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof(T));
  bits = exchange(mask, bits, source < 0 || source >= 32 ? lane() : source, site);
  memcpy(&value, &bits, sizeof(T));
  return value;
}

}  // namespace emulation

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments&&... arguments) {
  static_assert((sizeof(Parameters) + ... + 0) <= 4096, "a kernel takes 4 KB of arguments");
  return emulation::run_grid(*config, [&] { kernel(arguments...); });
}

inline int __clz(int value) { return value == 0 ? 32 : __builtin_clz(value); }

#define EMULATION_SITE emulation::Site site = emulation::Site::here()

inline void __syncthreads(EMULATION_SITE) { emulation::barrier(site); }
inline int __syncthreads_or(int vote, EMULATION_SITE) { return emulation::barrier(site, vote); }

template <class T>
T __shfl_up_sync(unsigned mask, T value, int distance, EMULATION_SITE) {
  return emulation::shuffle(mask, value, emulation::lane() - distance, site);
}

template <class T>
T __shfl_down_sync(unsigned mask, T value, int distance, EMULATION_SITE) {
  return emulation::shuffle(mask, value, emulation::lane() + distance, site);
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flipped, EMULATION_SITE) {
  return emulation::shuffle(mask, value, emulation::lane() ^ flipped, site);
}

inline unsigned __ballot_sync(unsigned mask, bool vote, EMULATION_SITE) {
  return static_cast<unsigned>(emulation::exchange(mask, vote, emulation::kBallot, site));
}

inline bool __any_sync(unsigned mask, bool vote, EMULATION_SITE) {
  return __ballot_sync(mask, vote, site) != 0;
}

inline bool __all_sync(unsigned mask, bool vote, EMULATION_SITE) {
  return __ballot_sync(mask, vote, site) == mask;
}
