// Batch norm's gradient ops.
#include <torch/csrc/stable/library.h>

#include <tuple>
#include <utility>

#include "ops/backend.h"
#include "ops/call.h"
#include "ops/checks.h"

namespace lrn_bn::ops {
namespace {

// What the ops share: checks the common arguments, then adds outputs as they are asked for.
class GradOp {
 public:
  GradOp(GradPhases phases, const Tensor& dy, const Tensor& x, const OptionalTensor& scale,
         const Tensor& mean, const Tensor& variance, double epsilon, int64_t channel_dim,
         const OptionalTensor& offset, int64_t activation, double negative_slope,
         const OptionalTensor& forward_scale, const OptionalTensor& side_input = {},
         const OptionalTensor& slopes = {}, const OptionalTensor& y = {})
      : checks("fused_batch_norm_grad", "x", x, channel_dim) {
    checks.like_main("y_backprop", dy);
    checks.like_main("y", y);
    checks.like_main("side_input", side_input);
    checks.channels_fit_in_memory();
    args.dtype = checks.dtype();
    args.phases = phases;
    args.scale = checks.channel_vector("scale", scale);
    args.offset = checks.channel_vector("offset", offset);
    args.mean = checks.reserve("reserve_space_1", mean);
    args.variance = checks.reserve("reserve_space_2", variance);
    args.epsilon = checks.epsilon(epsilon);
    args.activation = checks.activation(activation);
    args.negative_slope = checks.finite("negative_slope", negative_slope);
    args.slopes = first_row(checks.slopes(slopes, args.activation, /*by_sample=*/false));
    if (y) checks.y_tells_slope(side_input || slopes, args.activation, negative_slope);
    scale_grad_dtype_ = scale ? args.scale.dtype : statistics_dtype(args.dtype);
    offset_grad_dtype_ = offset ? args.offset.dtype : scale_grad_dtype_;
    if (forward_scale) {
      if (!scale) checks.fail("forward_scale is given, but scale is None");
      args.current_scale =
          std::exchange(args.scale, checks.channel_vector("forward_scale", forward_scale));
    }
    has_side_ = y || side_input;

    call_.emplace(x, args.dtype);
    args.extent = call_->extent(checks.channel_dim());
    args.x = call_->main_data();
    args.dy = call_->input(dy);
    args.y = call_->input(y);
    args.side_input = call_->input(side_input);
  }

  Tensor slopes_grad(const OptionalTensor& slopes) {
    if (!slopes) return call_->vector_output(0, args.dtype);
    Tensor tensor = call_->vector_output(slopes->size(0), args.slopes.dtype);
    args.slope_terms = static_cast<double*>(call_->scratch(checks.channels() * sizeof(double)));
    slopes_grad_ = {args.slope_terms, writable_vector(tensor), slopes->size(0)};
    return tensor;
  }

  Tensor dx() { return full_size(args.dx); }
  Tensor dz(bool wanted) {
    return has_side_ && wanted ? full_size(args.dz) : call_->vector_output(0, args.dtype);
  }
  Tensor scale_grad() { return parameter_grad(args.scale_grad, scale_grad_dtype_); }
  Tensor offset_grad() { return parameter_grad(args.offset_grad, offset_grad_dtype_); }

  Tensor sums() {
    Tensor tensor = call_->vector_output(2 * checks.channels(), DType::kFloat64);
    args.sums = static_cast<double*>(tensor.mutable_data_ptr());
    return tensor;
  }

  template <class... Outputs>
  std::tuple<Outputs...> run(Outputs... outputs) {
    const Kernels& kernels = backend::kernels();
    if (checks.channels() > 0) {
      (args.slopes.present() ? kernels.batch_norm_prelu_grad : kernels.batch_norm_grad)(args,
                                                                                        *call_);
    }
    if (slopes_grad_.size > 0) kernels.parameter_grads({checks.channels(), {slopes_grad_}}, *call_);
    return {outputs...};
  }

  const Checks checks;
  BatchNormGradArgs args{};

 private:
  Tensor full_size(void*& destination) {
    Tensor tensor = call_->output();
    destination = tensor.mutable_data_ptr();
    return tensor;
  }

  Tensor parameter_grad(ChannelVector& destination, DType dtype) {
    const bool skipped = args.phases == GradPhases::kFrozen;
    Tensor tensor = call_->vector_output(skipped ? 0 : checks.channels(), dtype);
    destination = writable_vector(tensor);
    return tensor;
  }

  std::optional<Call> call_;
  DType scale_grad_dtype_;
  DType offset_grad_dtype_;
  ParameterGrad slopes_grad_{};
  bool has_side_;
};

GradPhases local_phases(bool is_training, bool parameter_grads) {
  if (is_training) return GradPhases::kTraining;
  return parameter_grads ? GradPhases::kInference : GradPhases::kFrozen;
}

std::tuple<Tensor, Tensor, Tensor> fused_batch_norm_grad(
    const Tensor& dy, const Tensor& x, const OptionalTensor& scale, const Tensor& mean,
    const Tensor& variance, double epsilon, int64_t channel_dim, bool is_training,
    const OptionalTensor& offset, int64_t activation, double negative_slope,
    const OptionalTensor& forward_scale) {
  GradOp op(local_phases(is_training, true), dy, x, scale, mean, variance, epsilon, channel_dim,
            offset, activation, negative_slope, forward_scale);
  return op.run(op.dx(), op.scale_grad(), op.offset_grad());
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> fused_batch_norm_grad_with_choices(
    const Tensor& dy, const Tensor& x, const OptionalTensor& scale, const Tensor& mean,
    const Tensor& variance, double epsilon, int64_t channel_dim, bool is_training,
    const OptionalTensor& offset, int64_t activation, double negative_slope,
    const OptionalTensor& forward_scale, const OptionalTensor& side_input,
    const OptionalTensor& slopes, const OptionalTensor& y, bool side_grad, bool parameter_grads,
    bool sums_only) {
  const GradPhases phases =
      sums_only ? GradPhases::kSumsOnly : local_phases(is_training, parameter_grads || slopes);
  GradOp op(phases, dy, x, scale, mean, variance, epsilon, channel_dim, offset, activation,
            negative_slope, forward_scale, side_input, slopes, y);
  return op.run(sums_only ? op.sums() : op.dx(), op.scale_grad(), op.offset_grad(),
                op.dz(side_grad), op.slopes_grad(slopes));
}

Tensor batch_norm_grad_apply(const Tensor& gathered_sums, const Tensor& total_count,
                             const Tensor& dy, const Tensor& x, const OptionalTensor& scale,
                             const Tensor& mean, const Tensor& variance, double epsilon,
                             int64_t channel_dim, const OptionalTensor& offset, int64_t activation,
                             double negative_slope, const OptionalTensor& forward_scale,
                             const OptionalTensor& side_input, const OptionalTensor& slopes) {
  GradOp op(GradPhases::kApplyGathered, dy, x, scale, mean, variance, epsilon, channel_dim, offset,
            activation, negative_slope, forward_scale, side_input, slopes);
  op.args.gathered_sums =
      op.checks.gathered_rows("gathered_sums", gathered_sums, 2 * op.checks.channels());
  op.args.ranks = gathered_sums.size(0);
  op.checks.single_value("total_count", total_count, DType::kFloat64);
  op.args.total_count = static_cast<const double*>(total_count.const_data_ptr());
  return std::get<0>(op.run(op.dx()));
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(torch_lrn_bn, LRN_BN_DISPATCH_KEY, m) {
  m.impl("fused_batch_norm_grad", TORCH_BOX(&fused_batch_norm_grad));
  m.impl("_fused_batch_norm_grad", TORCH_BOX(&fused_batch_norm_grad_with_choices));
  m.impl("_batch_norm_grad_apply", TORCH_BOX(&batch_norm_grad_apply));
}

}  // namespace lrn_bn::ops
