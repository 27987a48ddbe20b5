// Every op's schema. Exported programs name these, so arguments are only ever appended, with
// defaults. There are no strings: each str argument leaks memory across the stable ABI.
#include <torch/csrc/stable/library.h>

STABLE_TORCH_LIBRARY(torch_lrn_bn, m) {
  // The window is [c - depth_radius, c + radius_after]; radius_after defaults to depth_radius.
  m.def(
      "lrn(Tensor input, int depth_radius=5, float bias=1.0, float alpha=1.0, float beta=0.5, int "
      "channel_dim=-1, int? radius_after=None) -> Tensor");
  // Without output_image, the output is recomputed from input_image.
  m.def(
      "lrn_grad(Tensor input_grads, Tensor input_image, Tensor? output_image, int depth_radius=5, "
      "float bias=1.0, float alpha=1.0, float beta=0.5, int channel_dim=-1, int? "
      "radius_after=None) -> Tensor");

  // activation: see core/activation.h. A missing scale is 1 and a missing offset 0.
  // Returns y, batch_mean, batch_variance, reserve_space_1, reserve_space_2. The grad ops take
  // float64 reserves too, with which a mean far from 0 costs no accuracy. negative_slopes, of 1 or
  // C values, make a leaky ReLU a PReLU.
  m.def(
      "fused_batch_norm(Tensor x, Tensor? scale, Tensor? offset, Tensor? mean=None, Tensor? "
      "variance=None, float epsilon=0.0001, int channel_dim=-1, bool is_training=True, float "
      "exponential_avg_factor=1.0, Tensor? side_input=None, int activation=0, float "
      "negative_slope=0.01, bool float64_reserves=False, Tensor? negative_slopes=None) -> (Tensor, "
      "Tensor, Tensor, Tensor, Tensor)");
  // With an activation, y_backprop is first taken back through it, at the values that this
  // offset, no side input and forward_scale (by default, scale) give. Returns x_backprop,
  // scale_backprop, offset_backprop. scale_backprop has the dtype of scale, else of the statistics;
  // offset_backprop that of offset, else of scale_backprop.
  m.def(
      "fused_batch_norm_grad(Tensor y_backprop, Tensor x, Tensor? scale, Tensor reserve_space_1, "
      "Tensor reserve_space_2, float epsilon=0.0001, int channel_dim=-1, bool is_training=True, "
      "Tensor? offset=None, int activation=0, float negative_slope=0.01, Tensor? "
      "forward_scale=None) -> (Tensor, Tensor, "
      "Tensor)");
  // The same with more choices. Given side_input, or in its place y to read a mask from, the
  // gradient before the activation is a fourth result if side_grad. The fifth is the slopes'. In
  // inference, parameter_grads=False skips the sums. With sums_only, for synchronised training, the
  // first result is this rank's sums. A result that is not computed has shape (0,).
  m.def(
      "_fused_batch_norm_grad(Tensor y_backprop, Tensor x, Tensor? scale, Tensor reserve_space_1, "
      "Tensor reserve_space_2, float epsilon, int channel_dim, bool is_training, Tensor? offset, "
      "int activation, float negative_slope, Tensor? forward_scale=None, Tensor? side_input=None, "
      "Tensor? negative_slopes=None, Tensor? y=None, "
      "bool side_grad=True, bool parameter_grads=True, bool sums_only=False) -> (Tensor, Tensor, "
      "Tensor, Tensor, Tensor)");

  // momentum=None is the cumulative average. Where total_count is given and 0, nothing changes.
  // For `guarded`, and `skipped` below, see core/running_stats.h.
  m.def(
      "_update_running_stats(Tensor(a!) running_mean, Tensor(b!) running_var, Tensor(c!)? "
      "num_batches_tracked, Tensor batch_mean, Tensor batch_variance, float? momentum, Tensor? "
      "total_count=None, bool guarded=True) -> ()");

  // An eager layer's whole forward pass. Returns y, and the mean and the biased variance that it
  // used, in float64; and copies of scale and offset, if backward cannot read the activation's
  // slope from y. Training moves any running statistics, by the biased variance if `biased`.
  m.def(
      "_fused_batch_norm_layer(Tensor x, Tensor? scale, Tensor? offset, Tensor? side_input, float "
      "epsilon, int channel_dim, int activation, float negative_slope, bool is_training, "
      "Tensor(a!)? running_mean, Tensor(b!)? running_var, Tensor(c!)? num_batches_tracked, float? "
      "momentum, bool guarded, bool biased, Tensor(d!)? skipped, Tensor? negative_slopes=None) -> "
      "(Tensor, Tensor, Tensor, Tensor?, Tensor?)");
  // Its two halves, which give the same bits. The first only checks scale, offset and epsilon, so
  // that bad ones change no state.
  m.def(
      "_batch_norm_statistics(Tensor x, Tensor? scale, Tensor? offset, float epsilon, int "
      "channel_dim, Tensor(a!)? running_mean, Tensor(b!)? "
      "running_var, Tensor(c!)? num_batches_tracked, float? momentum, bool guarded, bool biased, "
      "Tensor(d!)? skipped) -> (Tensor, Tensor)");
  m.def(
      "_fused_batch_norm_output(Tensor x, Tensor? scale, Tensor? offset, Tensor? side_input, float "
      "epsilon, int channel_dim, int activation, float negative_slope, Tensor mean, Tensor "
      "variance, Tensor? negative_slopes=None) -> Tensor");

  // For synchronised training. With C channels, what travels is float64: moments are (1 + 2C,),
  // gathered to (ranks, 1 + 2C); sums are (2C,), gathered to (ranks, 2C).
  m.def("_batch_norm_moments(Tensor x, int channel_dim) -> Tensor");
  // Returns fused_batch_norm's four statistics for the whole batch, with float64 reserves, and
  // total_count (float64, 0-d). It reads no value of x.
  m.def(
      "_batch_norm_merge(Tensor x, int channel_dim, Tensor gathered_moments) -> (Tensor, Tensor, "
      "Tensor, Tensor, Tensor)");
  // Returns x_backprop. Pass an already masked gradient with activation 0.
  m.def(
      "_batch_norm_grad_apply(Tensor gathered_sums, Tensor total_count, Tensor y_backprop, Tensor "
      "x, Tensor? scale, Tensor reserve_space_1, "
      "Tensor reserve_space_2, float epsilon, int channel_dim, Tensor? offset, int activation, "
      "float negative_slope, Tensor? forward_scale=None, Tensor? "
      "side_input=None, Tensor? negative_slopes=None) -> Tensor");

  // Axis 0 is the batch. scale, offset and negative_slopes are (C,) or (N, C), and the last may be
  // (1,). Returns y, and the mean and the biased variance as (N, num_groups) in float64. If it
  // widens, y and side_input are float32 beside an x of 16 bits, as under CUDA's autocast.
  m.def(
      "fused_group_norm(Tensor x, int num_groups, Tensor? scale, Tensor? offset, float "
      "epsilon=0.00001, int channel_dim=-1, Tensor? side_input=None, int activation=0, float "
      "negative_slope=0.01, Tensor? negative_slopes=None, bool widens=False) -> (Tensor, Tensor, "
      "Tensor)");
  // Its y again, to the bit.
  m.def(
      "_fused_group_norm_output(Tensor x, int num_groups, Tensor? scale, Tensor? offset, float "
      "epsilon, int channel_dim, Tensor? side_input, int activation, float negative_slope, Tensor? "
      "negative_slopes, Tensor mean, Tensor variance, bool widens=False) -> Tensor");
  // Returns the gradients of x, scale, offset, side_input and negative_slopes. Those of a missing
  // scale or offset are (C,), and the last two are (0,) if missing or not asked for. y may stand
  // for side_input where it tells the activation's slope.
  m.def(
      "fused_group_norm_grad(Tensor y_backprop, Tensor x, int num_groups, Tensor? scale, Tensor "
      "mean, Tensor variance, float epsilon=0.00001, int channel_dim=-1, Tensor? offset=None, "
      "Tensor? side_input=None, int activation=0, float negative_slope=0.01, Tensor? "
      "negative_slopes=None, Tensor? y=None, bool side_grad=True, Tensor? forward_scale=None, "
      "bool widens=False) -> (Tensor, Tensor, Tensor, Tensor, Tensor)");

  // Norms over the channels of each pixel. scale and offset are (C,), and widens is as above. A
  // grad op takes y_backprop and its op's arguments, and returns the gradients of x, scale and
  // offset.
  m.def(
      "fused_layer_norm(Tensor x, Tensor? scale, Tensor? offset, float epsilon=0.00001, int "
      "channel_dim=-1, int activation=0, float negative_slope=0.01, bool widens=False) -> Tensor");
  m.def(
      "fused_layer_norm_grad(Tensor y_backprop, Tensor x, Tensor? scale, Tensor? offset, float "
      "epsilon=0.00001, int channel_dim=-1, int activation=0, float negative_slope=0.01, bool "
      "widens=False) -> (Tensor, Tensor, Tensor)");
  // If it clamps, as F.normalize does, epsilon is the least mean square, and is not added.
  m.def(
      "fused_rms_norm(Tensor x, Tensor? scale, Tensor? offset, float epsilon=0.000001, int "
      "channel_dim=-1, int activation=0, float negative_slope=0.01, bool widens=False, bool "
      "clamps=False) -> Tensor");
  m.def(
      "fused_rms_norm_grad(Tensor y_backprop, Tensor x, Tensor? scale, Tensor? offset, float "
      "epsilon=0.000001, int channel_dim=-1, int activation=0, float negative_slope=0.01, bool "
      "widens=False, bool clamps=False) -> (Tensor, Tensor, Tensor)");
  // Axis 0 is the batch.
  m.def(
      "global_response_norm(Tensor x, Tensor? scale, Tensor? offset, float epsilon=0.000001, int "
      "channel_dim=-1, bool widens=False) -> Tensor");
  m.def(
      "global_response_norm_grad(Tensor y_backprop, Tensor x, Tensor? scale, Tensor? offset, float "
      "epsilon=0.000001, int channel_dim=-1, bool widens=False) -> (Tensor, Tensor, Tensor)");

  m.def("relu(Tensor features) -> Tensor");
  m.def("relu_grad(Tensor gradients, Tensor features) -> Tensor");

  // Of a tensor's bytes, as a few int64 values. Equal bytes on one device give equal values.
  m.def("_checksum(Tensor x) -> Tensor");
}
