// A block leaves one part of the checksum, so one launch does, with no atomics and nothing to zero.
#include "core/checksum.h"
#include "cuda/launch.cuh"

namespace lrn_bn::cuda {
namespace {

struct __align__(16) Words {
  uint64_t first, second;
};

LRN_BN_DEVICE uint64_t term_by_bytes(const void* data, int64_t index) {
  uint64_t word = 0;
  for (int i = 7; i >= 0; --i) word = word << 8 | static_cast<const uint8_t*>(data)[8 * index + i];
  return checksum_term(word, index);
}

__global__ void __launch_bounds__(kBlock) checksum_kernel(ChecksumArgs args) {
  const int64_t thread = int64_t{blockIdx.x} * kBlock + threadIdx.x, threads = args.parts * kBlock;
  const int64_t pairs = reinterpret_cast<uintptr_t>(args.data) % 16 == 0 ? args.bytes / 16 : 0;
  uint64_t sum = thread == 0 ? checksum_of_rest(args.data, args.bytes) : 0;
#pragma unroll 4
  for (int64_t i = thread; i < pairs; i += threads) {
    const Words words = static_cast<const Words*>(args.data)[i];
    sum += checksum_term(words.first, 2 * i) + checksum_term(words.second, 2 * i + 1);
  }
  for (int64_t i = 2 * pairs + thread; i < args.bytes / 8; i += threads) {
    sum += term_by_bytes(args.data, i);
  }
  for (int flipped = kWarp / 2; flipped > 0; flipped /= 2) {
    sum += __shfl_xor_sync(kWholeWarp, sum, flipped);
  }
  uint64_t* const of_warp = shared_memory<uint64_t>();
  if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = sum;
  __syncthreads();
  if (threadIdx.x != 0) return;
  for (int warp = 1; warp < kBlock / kWarp; ++warp) sum += of_warp[warp];
  args.sums[blockIdx.x] = sum;
}

}  // namespace
}  // namespace lrn_bn::cuda

void lrn_bn::entries::checksum(const ChecksumArgs& args, Context& context) {
  using namespace cuda;
  launch(checksum_kernel, {args.parts, kBlock, kBlock / kWarp * sizeof(uint64_t)}, context, args);
}
