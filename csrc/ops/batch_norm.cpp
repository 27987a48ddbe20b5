// Batch norm's forward ops.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include <tuple>
#include <utility>

#include "core/moments.h"
#include "ops/backend.h"
#include "ops/call.h"
#include "ops/checks.h"

namespace lrn_bn::ops {
namespace {

using Results = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor>;

// What the ops share: checks their arguments, and only then adds outputs as they are asked for.
class ForwardOp {
 public:
  ForwardOp(const char* name, const Tensor& x, int64_t channel_dim)
      : checks(name, "x", x, channel_dim), x_(x) {
    checks.channels_fit_in_memory();
    args.dtype = checks.dtype();
    args.average_factor = 1;
  }

  void normalizes(const OptionalTensor& scale, const OptionalTensor& offset,
                  const OptionalTensor& side_input, double epsilon, int64_t activation,
                  double negative_slope, const OptionalTensor& slopes = {}) {
    args.scale = checks.channel_vector("scale", scale);
    args.offset = checks.channel_vector("offset", offset);
    args.epsilon = checks.epsilon(epsilon);
    args.activation = checks.activation(activation);
    args.negative_slope = checks.finite("negative_slope", negative_slope);
    args.slopes = first_row(checks.slopes(slopes, args.activation, /*by_sample=*/false));
    checks.like_main("side_input", side_input);
    side_input_ = side_input;
  }

  void is_given(const OptionalTensor& mean, const OptionalTensor& variance, const char* when,
                bool float64_too = false) {
    if (!mean || !variance) {
      checks.fail(mean ? "variance" : "mean", " is None, but mean and variance of shape (",
                  checks.channels(), ",) are required ", when);
    }
    args.mean = float64_too ? checks.reserve("mean", *mean) : checks.channel_vector("mean", mean);
    args.variance = float64_too ? checks.reserve("variance", *variance)
                                : checks.channel_vector("variance", variance);
  }

  void tracks(const OptionalTensor& mean, const OptionalTensor& variance,
              const OptionalTensor& batches, std::optional<double> momentum, bool guarded,
              bool biased, const OptionalTensor& skipped) {
    if (!mean && !variance) return;
    if (!mean || !variance) checks.fail("running_mean and running_var must both be given");
    args.running =
        checks.running_stats(*mean, *variance, batches, momentum, guarded, checks.channels());
    args.tracks_biased_variance = biased;
    cumulative_ = !momentum;
    if (!skipped) return;
    checks.statistic("skipped", *skipped, checks.channels());
    args.running.skipped = writable_vector(*skipped);
  }

  Call& call() { return call_ ? *call_ : call_.emplace(x_, args.dtype); }

  Tensor y() {
    Tensor tensor = call().output();
    args.y = tensor.mutable_data_ptr();
    return tensor;
  }

  Tensor statistic(ChannelVector& destination, bool float64 = false) {
    const DType dtype = float64 ? DType::kFloat64 : statistics_dtype(args.dtype);
    Tensor tensor = call().vector_output(checks.channels(), dtype);
    destination = writable_vector(tensor);
    return tensor;
  }

  OptionalTensor copy_of(const ChannelVector& source, ChannelVector& destination) {
    if (!source.present()) return {};
    Tensor tensor = call().vector_output(checks.channels(), source.dtype);
    destination = writable_vector(tensor);
    return tensor;
  }

  std::tuple<Tensor, Tensor, Tensor, Tensor> statistics(bool float64_reserves) {
    return {statistic(args.batch_mean), statistic(args.batch_variance),
            statistic(args.reserve_mean, float64_reserves),
            statistic(args.reserve_variance, float64_reserves)};
  }

  template <class Outputs>
  Outputs run(Outputs outputs) {
    args.extent = call().extent(checks.channel_dim());
    args.x = call().main_data();
    args.side_input = call().input(side_input_);
    if (checks.channels() == 0) return outputs;
    if (cumulative_ && args.extent.size() != 0) {
      run_then_update();
    } else {
      run_kernel();
    }
    return outputs;
  }

  const Checks checks;
  BatchNormArgs args{};

 private:
  void run_kernel() {
    const Kernels& kernels = backend::kernels();
    (args.slopes.present() ? kernels.batch_norm_prelu : kernels.batch_norm)(args, call());
  }

  void run_then_update() {
    const RunningStats running = std::exchange(args.running, {});
    const Tensor mean = statistic(args.batch_mean), unbiased = statistic(args.batch_variance);
    run_kernel();
    const auto variance = args.tracks_biased_variance ? args.reserve_variance : args.batch_variance;
    backend::kernels().update_running_stats(
        {checks.channels(), running, args.batch_mean, variance, cumulative_, nullptr}, call());
  }

  const Tensor& x_;
  OptionalTensor side_input_;
  std::optional<Call> call_;
  bool cumulative_ = false;
};

Results fused_batch_norm(const Tensor& x, const OptionalTensor& scale, const OptionalTensor& offset,
                         const OptionalTensor& mean, const OptionalTensor& variance, double epsilon,
                         int64_t channel_dim, bool is_training, double exponential_avg_factor,
                         const OptionalTensor& side_input, int64_t activation,
                         double negative_slope, bool float64_reserves,
                         const OptionalTensor& slopes) {
  ForwardOp op("fused_batch_norm", x, channel_dim);
  op.normalizes(scale, offset, side_input, epsilon, activation, negative_slope, slopes);
  op.args.statistics = is_training ? Statistics::kOfBatch : Statistics::kGiven;
  op.args.average_factor = op.checks.finite("exponential_avg_factor", exponential_avg_factor);
  if (!is_training || exponential_avg_factor != 1) {
    op.is_given(mean, variance,
                is_training ? "when exponential_avg_factor is not 1" : "with is_training=False");
  }
  return op.run(std::tuple_cat(std::make_tuple(op.y()), op.statistics(float64_reserves)));
}

std::tuple<Tensor, Tensor, Tensor, OptionalTensor, OptionalTensor> fused_batch_norm_layer(
    const Tensor& x, const OptionalTensor& scale, const OptionalTensor& offset,
    const OptionalTensor& side_input, double epsilon, int64_t channel_dim, int64_t activation,
    double negative_slope, bool is_training, const OptionalTensor& running_mean,
    const OptionalTensor& running_var, const OptionalTensor& num_batches_tracked,
    std::optional<double> momentum, bool guarded, bool biased, const OptionalTensor& skipped,
    const OptionalTensor& slopes) {
  ForwardOp op("fused_batch_norm", x, channel_dim);
  op.normalizes(scale, offset, side_input, epsilon, activation, negative_slope, slopes);
  op.args.statistics = is_training ? Statistics::kOfBatch : Statistics::kGiven;
  if (is_training) {
    op.tracks(running_mean, running_var, num_batches_tracked, momentum, guarded, biased, skipped);
  } else {
    op.is_given(running_mean, running_var, "with is_training=False", /*float64_too=*/true);
  }
  const bool copies = activation != 0 && !(side_input && is_mask(op.args.activation));
  return op.run(
      std::tuple{op.y(), op.statistic(op.args.reserve_mean, /*float64=*/true),
                 op.statistic(op.args.reserve_variance, /*float64=*/true),
                 op.copy_of(copies ? op.args.scale : ChannelVector{}, op.args.scale_copy),
                 op.copy_of(copies ? op.args.offset : ChannelVector{}, op.args.offset_copy)});
}

std::tuple<Tensor, Tensor> batch_norm_statistics(
    const Tensor& x, const OptionalTensor& scale, const OptionalTensor& offset, double epsilon,
    int64_t channel_dim, const OptionalTensor& running_mean, const OptionalTensor& running_var,
    const OptionalTensor& num_batches_tracked, std::optional<double> momentum, bool guarded,
    bool biased, const OptionalTensor& skipped) {
  ForwardOp op("fused_batch_norm", x, channel_dim);
  op.checks.channel_vector("scale", scale);
  op.checks.channel_vector("offset", offset);
  op.checks.epsilon(epsilon);
  op.args.statistics = Statistics::kOfBatch;
  op.tracks(running_mean, running_var, num_batches_tracked, momentum, guarded, biased, skipped);
  return op.run(std::tuple{op.statistic(op.args.reserve_mean, /*float64=*/true),
                           op.statistic(op.args.reserve_variance, /*float64=*/true)});
}

Tensor fused_batch_norm_output(const Tensor& x, const OptionalTensor& scale,
                               const OptionalTensor& offset, const OptionalTensor& side_input,
                               double epsilon, int64_t channel_dim, int64_t activation,
                               double negative_slope, const Tensor& mean, const Tensor& variance,
                               const OptionalTensor& slopes) {
  ForwardOp op("fused_batch_norm", x, channel_dim);
  op.normalizes(scale, offset, side_input, epsilon, activation, negative_slope, slopes);
  op.args.statistics = Statistics::kGiven;
  op.is_given(mean, variance, "", /*float64_too=*/true);
  return op.run(op.y());
}

Tensor batch_norm_moments(const Tensor& x, int64_t channel_dim) {
  const Checks checks("batch_norm_moments", "x", x, channel_dim);
  checks.channels_fit_in_memory();

  Call call(x, checks.dtype());
  Tensor row = call.vector_output(moments_row_size(checks.channels()), DType::kFloat64);
  if (checks.channels() == 0) return torch::stable::zero_(row);
  backend::kernels().moments({call.extent(checks.channel_dim()), checks.dtype(), call.main_data(),
                              static_cast<double*>(row.mutable_data_ptr())},
                             call);
  return row;
}

Results batch_norm_merge(const Tensor& x, int64_t channel_dim, const Tensor& gathered_moments) {
  ForwardOp op("batch_norm_merge", x, channel_dim);
  op.args.statistics = Statistics::kGathered;
  op.args.gathered_moments = op.checks.gathered_rows("gathered_moments", gathered_moments,
                                                     moments_row_size(op.checks.channels()));
  op.args.ranks = gathered_moments.size(0);

  Tensor total_count = op.call().scalar_output(DType::kFloat64);
  if (op.checks.channels() == 0) torch::stable::zero_(total_count);
  op.args.total_count = static_cast<double*>(total_count.mutable_data_ptr());
  return op.run(
      std::tuple_cat(op.statistics(/*float64_reserves=*/true), std::make_tuple(total_count)));
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(torch_lrn_bn, LRN_BN_DISPATCH_KEY, m) {
  m.impl("fused_batch_norm", TORCH_BOX(&fused_batch_norm));
  m.impl("_fused_batch_norm_layer", TORCH_BOX(&fused_batch_norm_layer));
  m.impl("_batch_norm_statistics", TORCH_BOX(&batch_norm_statistics));
  m.impl("_fused_batch_norm_output", TORCH_BOX(&fused_batch_norm_output));
  m.impl("_batch_norm_moments", TORCH_BOX(&batch_norm_moments));
  m.impl("_batch_norm_merge", TORCH_BOX(&batch_norm_merge));
}

}  // namespace lrn_bn::ops
