// Group norm's ops.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include <cmath>
#include <tuple>
#include <utility>

#include "ops/backend.h"
#include "ops/call.h"
#include "ops/checks.h"

namespace lrn_bn::ops {
namespace {

// What the ops share. Nothing is allocated before start(), so all checks come first.
class GroupOp {
 public:
  GroupOp(const char* name, const Tensor& x, int64_t num_groups, const OptionalTensor& scale,
          const OptionalTensor& offset, double epsilon, int64_t channel_dim,
          const OptionalTensor& side_input, int64_t activation, double negative_slope,
          const OptionalTensor& slopes, bool widens)
      : checks(name, "x", x, channel_dim, widens), x_(x), num_groups_(num_groups) {
    checks.channels_fit_in_memory();
    norm.dtype = checks.dtype();
    norm.widens = widens;
    norm.scale = checks.channel_matrix("scale", scale);
    norm.offset = checks.channel_matrix("offset", offset);
    norm.groups.size = checks.channels() / checks.groups(num_groups);
    norm.epsilon = checks.epsilon(epsilon);
    this->activation = checks.activation(activation);
    norm.negative_slope = checks.finite("negative_slope", negative_slope);
    norm.slopes = checks.slopes(slopes, this->activation, /*by_sample=*/true);
    checks.like_main("side_input", side_input);
  }

  void is_given(const Tensor& mean, const Tensor& variance) {
    norm.mean = checks.group_statistic("mean", mean, num_groups_);
    norm.variance = checks.group_statistic("variance", variance, num_groups_);
  }

  bool is_empty() const { return x_.numel() == 0; }

  Call& start() {
    Call& call = call_.emplace(x_, norm.dtype);
    if (is_empty()) return call;
    call.put_samples_apart();
    norm.groups.samples = x_.size(0);
    norm.groups.sample = call.sample_extent(checks.channel_dim());
    return call;
  }

  Tensor y(const OptionalTensor& side_input, double* mean, double* variance) {
    Tensor y = call_->output(checks.output_dtype());
    if (is_empty()) return y;
    const OutputTensors tensors{activation, call_->main_data(), call_->input(side_input),
                                y.mutable_data_ptr()};
    backend::kernels().group_norm({norm, tensors, mean, variance}, *call_);
    return call_->as_given(y);
  }

  const Checks checks;
  GroupNorm norm{};
  Activation activation;

 private:
  const Tensor& x_;
  const int64_t num_groups_;
  std::optional<Call> call_;
};

double* doubles_of(const Tensor& tensor) { return static_cast<double*>(tensor.mutable_data_ptr()); }

std::tuple<Tensor, Tensor, Tensor> fused_group_norm(
    const Tensor& x, int64_t num_groups, const OptionalTensor& scale, const OptionalTensor& offset,
    double epsilon, int64_t channel_dim, const OptionalTensor& side_input, int64_t activation,
    double negative_slope, const OptionalTensor& slopes, bool widens) {
  GroupOp op("fused_group_norm", x, num_groups, scale, offset, epsilon, channel_dim, side_input,
             activation, negative_slope, slopes, widens);
  const Call& call = op.start();
  const Tensor mean = call.matrix_output(x.size(0), num_groups, DType::kFloat64);
  const Tensor variance = call.matrix_output(x.size(0), num_groups, DType::kFloat64);
  if (op.is_empty()) {
    for (const Tensor& statistic : {mean, variance}) torch::stable::fill_(statistic, NAN);
  }
  return {op.y(side_input, doubles_of(mean), doubles_of(variance)), mean, variance};
}

Tensor fused_group_norm_output(const Tensor& x, int64_t num_groups, const OptionalTensor& scale,
                               const OptionalTensor& offset, double epsilon, int64_t channel_dim,
                               const OptionalTensor& side_input, int64_t activation,
                               double negative_slope, const OptionalTensor& slopes,
                               const Tensor& mean, const Tensor& variance, bool widens) {
  GroupOp op("fused_group_norm", x, num_groups, scale, offset, epsilon, channel_dim, side_input,
             activation, negative_slope, slopes, widens);
  op.is_given(mean, variance);
  op.start();
  return op.y(side_input, nullptr, nullptr);
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> fused_group_norm_grad(
    const Tensor& dy, const Tensor& x, int64_t num_groups, const OptionalTensor& scale,
    const Tensor& mean, const Tensor& variance, double epsilon, int64_t channel_dim,
    const OptionalTensor& offset, const OptionalTensor& side_input, int64_t activation,
    double negative_slope, const OptionalTensor& slopes, const OptionalTensor& y, bool side_grad,
    const OptionalTensor& forward_scale, bool widens) {
  GroupOp op("fused_group_norm_grad", x, num_groups, scale, offset, epsilon, channel_dim,
             side_input, activation, negative_slope, slopes, widens);
  op.checks.like_main("y_backprop", dy);
  op.checks.like_main("y", y);
  if (y) op.checks.y_tells_slope(side_input || slopes, op.activation, negative_slope);
  op.is_given(mean, variance);
  if (forward_scale) {
    if (!scale) op.checks.fail("forward_scale is given, but scale is None");
    op.norm.current_scale =
        std::exchange(op.norm.scale, op.checks.channel_matrix("forward_scale", forward_scale));
  }

  Call& call = op.start();
  const int64_t channels = op.checks.channels(), terms = op.is_empty() ? 0 : x.size(0) * channels;
  const bool has_dz = side_grad && (side_input || y);
  const Tensor dx = call.output();
  const Tensor dz =
      has_dz ? call.output(op.checks.output_dtype()) : call.vector_output(0, op.norm.dtype);
  const Tensor grads[] = {call.gradient_for(scale, channels), call.gradient_for(offset, channels),
                          call.gradient_for(slopes, 0)};
  double* const sums =
      static_cast<double*>(call.scratch((slopes ? 3 : 2) * terms * sizeof(double)));
  if (!op.is_empty()) {
    const GradTensors tensors{op.activation,          call.input(dy),
                              call.main_data(),       call.input(y),
                              call.input(side_input), has_dz ? dz.mutable_data_ptr() : nullptr,
                              dx.mutable_data_ptr()};
    backend::kernels().group_norm_grad(
        {op.norm, tensors, sums, sums + terms, slopes ? sums + 2 * terms : nullptr}, call);
  }
  ParameterGradsArgs totals{terms, {}};
  for (int i = 0; i < 3; ++i) {
    const ChannelVector values{grads[i].mutable_data_ptr(), 1, *dtype_of(grads[i])};
    totals.grads[i] = {sums + i * terms, values, grads[i].numel()};
  }
  backend::kernels().parameter_grads(totals, call);
  return {call.as_given(dx), grads[0], grads[1], has_dz ? call.as_given(dz) : dz, grads[2]};
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(torch_lrn_bn, LRN_BN_DISPATCH_KEY, m) {
  m.impl("fused_group_norm", TORCH_BOX(&fused_group_norm));
  m.impl("_fused_group_norm_output", TORCH_BOX(&fused_group_norm_output));
  m.impl("fused_group_norm_grad", TORCH_BOX(&fused_group_norm_grad));
}

}  // namespace lrn_bn::ops
