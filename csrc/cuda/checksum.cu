// A block leaves one part of the checksum, so one launch does, with no atomics and nothing to zero.
#include "core/checksum.h"
#include "cuda/launch.cuh"

namespace lrn_bn::cuda {
namespace {

struct __align__(16) Words {
  uint64_t first, second;
};

__global__ void __launch_bounds__(kBlock) checksum_kernel(ChecksumArgs args) {
  const int64_t pairs = args.bytes / 16, thread = int64_t{blockIdx.x} * kBlock + threadIdx.x;
  uint64_t sum = 0;
#pragma unroll 4
  for (int64_t i = thread; i < pairs; i += args.parts * kBlock) {
    const Words words = static_cast<const Words*>(args.data)[i];
    sum += checksum_term(words.first, 2 * i) + checksum_term(words.second, 2 * i + 1);
  }
  if (thread == 0) {
    sum += checksum_of_rest(args.data, args.bytes);
    if (args.bytes % 16 >= 8) {
      sum += checksum_term(static_cast<const uint64_t*>(args.data)[2 * pairs], 2 * pairs);
    }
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
