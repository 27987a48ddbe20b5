// The update of a layer's running statistics.
#include "core/running_stats.h"
#include "cuda/launch.cuh"

namespace lrn_bn::cuda {
namespace {

constexpr int kMostThreads = 1024;

// One block, so that a barrier can separate the reads of the counter from its increment.
__global__ void __launch_bounds__(kMostThreads) running_stats_kernel(RunningStatsArgs args) {
  if (args.batch_is_empty()) return;
  const double earlier_batches = args.earlier_batches();
  bool counts = args.always_counts();
  for (int64_t channel = threadIdx.x; !counts && channel < args.channels; channel += blockDim.x) {
    counts = args.takes(channel);
  }
  if (!__syncthreads_or(counts)) return;
  if (threadIdx.x == 0) args.running.batches.advance();
  for (int64_t channel = threadIdx.x; channel < args.channels; channel += blockDim.x) {
    args.update(channel, earlier_batches);
  }
}

}  // namespace
}  // namespace lrn_bn::cuda

void lrn_bn::entries::update_running_stats(const RunningStatsArgs& args, Context& context) {
  using namespace cuda;
  const int64_t threads = round_up(larger<int64_t>(args.channels, 1), kWarp);
  launch(running_stats_kernel, {1, static_cast<int>(smaller<int64_t>(threads, kMostThreads))},
         context, args);
}
