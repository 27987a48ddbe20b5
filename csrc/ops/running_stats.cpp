// The update of running statistics as an op of its own, which is how graphs hold it.
#include <torch/csrc/stable/library.h>

#include "ops/backend.h"
#include "ops/call.h"
#include "ops/checks.h"

namespace lrn_bn::ops {
namespace {

void update_running_stats(const Tensor& running_mean, const Tensor& running_var,
                          const OptionalTensor& num_batches_tracked, const Tensor& batch_mean,
                          const Tensor& batch_variance, std::optional<double> momentum,
                          const OptionalTensor& total_count, bool guarded) {
  const Checks checks("update_running_stats", "batch_mean", batch_mean);
  RunningStatsArgs args{};
  args.channels = batch_mean.numel();
  args.batch_mean = checks.statistic("batch_mean", batch_mean, args.channels);
  args.batch_variance = checks.statistic("batch_variance", batch_variance, args.channels);
  args.running = checks.running_stats(running_mean, running_var, num_batches_tracked, momentum,
                                      guarded, args.channels);
  args.cumulative = !momentum;
  if (total_count) {
    checks.single_value("total_count", *total_count, DType::kFloat64);
    args.total_count = static_cast<const double*>(total_count->const_data_ptr());
  }
  Call call(batch_mean, checks.dtype());
  backend::kernels().update_running_stats(args, call);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(torch_lrn_bn, LRN_BN_DISPATCH_KEY, m) {
  m.impl("_update_running_stats", TORCH_BOX(&update_running_stats));
}

}  // namespace lrn_bn::ops
