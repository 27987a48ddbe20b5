// One launch: its limits, and the order in which its blocks and threads run.
#include <algorithm>
#include <mutex>
#include <numeric>
#include <random>

#include "core/kernels.h"
#include "runtime.h"

namespace emulation {
namespace {

enum class Order { kShuffled, kAscending, kDescending };

std::mutex device;
Order order = Order::kShuffled;
std::minstd_rand generator;
thread_local std::string last_error;
int multiprocessors;
bool has_faulted;
int launches;

const char* broken_limit(const cudaLaunchConfig_t& config) {
  const dim3 &grid = config.gridDim, &block = config.blockDim;
  const uint64_t threads = uint64_t{block.x} * block.y * block.z;
  if (threads == 0 || grid.x == 0 || grid.y == 0 || grid.z == 0) return "an empty launch";
  if (threads > 1024 || block.z > 64) return "too many threads in a block";
  if (grid.x > INT32_MAX || grid.y > 65535 || grid.z > 65535) return "too many blocks in a grid";
  if (config.dynamicSmemBytes > 48 * 1024) return "too much shared memory";
  return nullptr;
}

template <class Index>
std::vector<Index> next_order(Index count) {
  std::vector<Index> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  if (order == Order::kDescending) std::reverse(indices.begin(), indices.end());
  if (order == Order::kShuffled) std::shuffle(indices.begin(), indices.end(), generator);
  return indices;
}

std::string run_blocks(const cudaLaunchConfig_t& config, const std::function<void()>& kernel) {
  if (const char* limit = broken_limit(config)) return limit;
  const std::lock_guard<std::mutex> lock(device);
  ++launches;
  note_launch();
  gridDim = config.gridDim;
  blockDim = config.blockDim;
  const auto thread_order = next_order<int>(blockDim.x * blockDim.y * blockDim.z);
  for (const uint64_t block : next_order(uint64_t{gridDim.x} * gridDim.y * gridDim.z)) {
    blockIdx =
        dim3(block % gridDim.x, block / gridDim.x % gridDim.y, block / gridDim.x / gridDim.y);
    reset_shared_memory(config.dynamicSmemBytes);
    const std::string error = run_block(kernel, thread_order);
    if (!error.empty()) return error + " (block " + std::to_string(block) + ")";
  }
  return {};
}

}  // namespace

cudaError_t run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& kernel) {
  last_error = run_blocks(config, kernel);
  return last_error.empty() ? cudaSuccess : cudaErrorLaunchFailure;
}

}  // namespace emulation

const char* cudaGetErrorString(cudaError_t) { return emulation::last_error.c_str(); }

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  *value = emulation::multiprocessors;
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t*, size_t*) {
  if (!emulation::has_faulted) return cudaSuccess;
  emulation::last_error = "an illegal memory access was encountered";
  return cudaErrorLaunchFailure;
}

LRN_BN_EXPORT void emulation_set_device(int multiprocessors, int has_faulted) {
  emulation::multiprocessors = multiprocessors;
  emulation::has_faulted = has_faulted != 0;
}

LRN_BN_EXPORT int emulation_launches() { return emulation::launches; }

// Also restarts the sequence of shuffled orders, so that a failure can be repeated.
LRN_BN_EXPORT void emulation_set_order(int order) {
  emulation::order = static_cast<emulation::Order>(order);
  emulation::generator.seed();
}
