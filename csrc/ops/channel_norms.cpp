// The ops of layer norm, RMS norm and GRN.
#include <torch/csrc/stable/library.h>

#include <tuple>

#include "ops/backend.h"
#include "ops/call.h"
#include "ops/checks.h"

namespace lrn_bn::ops {
namespace {

using Gradients = std::tuple<Tensor, Tensor, Tensor>;

// What all six ops are given, once it has been checked.
struct Operands {
  Operands(const char* op, const Tensor& x, const OptionalTensor& scale,
           const OptionalTensor& offset, double epsilon, int64_t channel_dim, bool widens)
      : checks(op, "x", x, channel_dim, widens),
        x(x),
        scale(scale),
        offset(offset),
        widens(widens),
        scale_values(checks.channel_vector("scale", scale)),
        offset_values(checks.channel_vector("offset", offset)),
        epsilon(checks.epsilon(epsilon)) {
    checks.channels_fit_in_memory();
  }

  const Checks checks;
  const Tensor& x;
  const OptionalTensor &scale, &offset;
  const bool widens;
  const ChannelVector scale_values, offset_values;
  const double epsilon;
};

struct ParameterGrads {
  ParameterGrads(const Operands& a, const Call& call)
      : channels(a.checks.channels()),
        scale(call.gradient_for(a.scale, channels)),
        offset(call.gradient_for(a.offset, channels)) {}

  // From so many terms of each, which lie one after the other.
  void add_up(const double* terms, int64_t count, Call& call) const {
    backend::kernels().parameter_grads({count,
                                        {{terms, writable_vector(scale), channels},
                                         {terms + count, writable_vector(offset), channels}}},
                                       call);
  }

  const int64_t channels;
  const Tensor scale, offset;
};

// Its extent and x are left to the call.
PixelNorm pixel_norm_of(const Operands& a, PixelDivisor divisor, int64_t activation,
                        double negative_slope) {
  return {{},
          a.checks.dtype(),
          a.widens,
          divisor,
          a.epsilon,
          a.checks.activation(activation),
          a.checks.finite("negative_slope", negative_slope),
          a.scale_values,
          a.offset_values,
          nullptr};
}

Tensor pixel_output(const Operands& a, PixelNorm norm) {
  Call call(a.x, norm.dtype);
  Tensor y = call.output(a.checks.output_dtype());
  if (y.numel() == 0) return y;
  norm.extent = call.extent(a.checks.channel_dim());
  norm.x = call.main_data();
  backend::kernels().pixel_norm({norm, y.mutable_data_ptr()}, call);
  return y;
}

Gradients pixel_gradients(const Tensor& dy, const Operands& a, PixelNorm norm) {
  a.checks.like_main("y_backprop", dy);
  Call call(a.x, norm.dtype);
  const Tensor dx = call.output();
  const ParameterGrads grads(a, call);
  if (dx.numel() == 0) {
    grads.add_up(nullptr, 0, call);
  } else {
    norm.extent = call.extent(a.checks.channel_dim());
    norm.x = call.main_data();
    backend::kernels().pixel_norm_grad(
        {norm, call.input(dy), dx.mutable_data_ptr(), writable_vector(grads.scale),
         writable_vector(grads.offset)},
        call);
  }
  return {dx, grads.scale, grads.offset};
}

Tensor fused_layer_norm(const Tensor& x, const OptionalTensor& scale, const OptionalTensor& offset,
                        double epsilon, int64_t channel_dim, int64_t activation,
                        double negative_slope, bool widens) {
  const Operands a("fused_layer_norm", x, scale, offset, epsilon, channel_dim, widens);
  return pixel_output(a, pixel_norm_of(a, PixelDivisor::kDeviation, activation, negative_slope));
}

Gradients fused_layer_norm_grad(const Tensor& dy, const Tensor& x, const OptionalTensor& scale,
                                const OptionalTensor& offset, double epsilon, int64_t channel_dim,
                                int64_t activation, double negative_slope, bool widens) {
  const Operands a("fused_layer_norm_grad", x, scale, offset, epsilon, channel_dim, widens);
  return pixel_gradients(dy, a,
                         pixel_norm_of(a, PixelDivisor::kDeviation, activation, negative_slope));
}

PixelDivisor rms(bool clamps) { return clamps ? PixelDivisor::kClampedRms : PixelDivisor::kRms; }

Tensor fused_rms_norm(const Tensor& x, const OptionalTensor& scale, const OptionalTensor& offset,
                      double epsilon, int64_t channel_dim, int64_t activation,
                      double negative_slope, bool widens, bool clamps) {
  const Operands a("fused_rms_norm", x, scale, offset, epsilon, channel_dim, widens);
  return pixel_output(a, pixel_norm_of(a, rms(clamps), activation, negative_slope));
}

Gradients fused_rms_norm_grad(const Tensor& dy, const Tensor& x, const OptionalTensor& scale,
                              const OptionalTensor& offset, double epsilon, int64_t channel_dim,
                              int64_t activation, double negative_slope, bool widens, bool clamps) {
  const Operands a("fused_rms_norm_grad", x, scale, offset, epsilon, channel_dim, widens);
  return pixel_gradients(dy, a, pixel_norm_of(a, rms(clamps), activation, negative_slope));
}

// Of an x that is not empty.
ResponseNorm response_norm_of(const Operands& a, Call& call) {
  call.put_samples_apart();
  return {{a.x.size(0), call.sample_extent(a.checks.channel_dim()), a.checks.channels()},
          a.checks.dtype(),
          a.widens,
          a.epsilon,
          a.scale_values,
          a.offset_values,
          call.main_data()};
}

Tensor global_response_norm(const Tensor& x, const OptionalTensor& scale,
                            const OptionalTensor& offset, double epsilon, int64_t channel_dim,
                            bool widens) {
  const Operands a("global_response_norm", x, scale, offset, epsilon, channel_dim, widens);
  a.checks.groups(1);
  Call call(x, a.checks.dtype());
  if (x.numel() == 0) return call.output(a.checks.output_dtype());
  const ResponseNorm norm = response_norm_of(a, call);
  const Tensor y = call.output(a.checks.output_dtype());
  backend::kernels().response_norm({norm, y.mutable_data_ptr()}, call);
  return call.as_given(y);
}

Gradients global_response_norm_grad(const Tensor& dy, const Tensor& x, const OptionalTensor& scale,
                                    const OptionalTensor& offset, double epsilon,
                                    int64_t channel_dim, bool widens) {
  const Operands a("global_response_norm_grad", x, scale, offset, epsilon, channel_dim, widens);
  a.checks.groups(1);
  a.checks.like_main("y_backprop", dy);
  Call call(x, a.checks.dtype());
  const ParameterGrads grads(a, call);
  if (x.numel() == 0) {
    grads.add_up(nullptr, 0, call);
    return {call.output(), grads.scale, grads.offset};
  }
  const ResponseNorm norm = response_norm_of(a, call);
  const int64_t count = norm.groups.all_channels();
  double* const terms = static_cast<double*>(call.scratch(2 * count * sizeof(double)));
  const Tensor dx = call.output();
  backend::kernels().response_norm_grad(
      {norm, call.input(dy), dx.mutable_data_ptr(), terms, terms + count}, call);
  grads.add_up(terms, count, call);
  return {call.as_given(dx), grads.scale, grads.offset};
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(torch_lrn_bn, LRN_BN_DISPATCH_KEY, m) {
  m.impl("fused_layer_norm", TORCH_BOX(&fused_layer_norm));
  m.impl("fused_layer_norm_grad", TORCH_BOX(&fused_layer_norm_grad));
  m.impl("fused_rms_norm", TORCH_BOX(&fused_rms_norm));
  m.impl("fused_rms_norm_grad", TORCH_BOX(&fused_rms_norm_grad));
  m.impl("global_response_norm", TORCH_BOX(&global_response_norm));
  m.impl("global_response_norm_grad", TORCH_BOX(&global_response_norm_grad));
}

}  // namespace lrn_bn::ops
