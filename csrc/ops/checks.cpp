#include "ops/checks.h"

#include <cmath>

namespace lrn_bn::ops {
namespace {

// Of a tensor with one or two axes.
ChannelMatrix readable_matrix(const Tensor& tensor) {
  const int64_t last = tensor.dim() - 1;
  return {{const_cast<void*>(tensor.const_data_ptr()), 1, *dtype_of(tensor)},
          last == 0 ? 0 : tensor.stride(0),
          tensor.size(last) == 1 ? 0 : tensor.stride(last)};
}

}  // namespace

Checks::Checks(const char* op, const char* name, const Tensor& main)
    : op_(op), name_(name), main_(main) {
  const auto dtype = dtype_of(main);
  if (!dtype) {
    fail(name, " must have dtype float32, float64, float16, bfloat16 or an integer dtype, but got ",
         dtype_name(main));
  }
  dtype_ = *dtype;
  reachable(name, main);
}

Checks::Checks(const char* op, const char* name, const Tensor& main, int64_t channel_dim,
               bool widens)
    : op_(op), name_(name), main_(main), widens_(widens) {
  const auto dtype = dtype_of(main);
  if (!dtype || !is_float(*dtype)) {
    fail(name, " must have dtype float32, float64, float16 or bfloat16, but got ",
         dtype_name(main));
  }
  const int64_t rank = main.dim();
  if (rank < 2) {
    fail(name, " must have at least 2 dimensions, but got rank ", rank, ", shape ",
         shape_text(main));
  }
  if (channel_dim < -rank || channel_dim >= rank) {
    fail("channel_dim must be in [", -rank, ", ", rank - 1, "] for ", name, " of shape ",
         shape_text(main), ", but got ", channel_dim);
  }
  dtype_ = *dtype;
  reachable(name, main);
  channel_dim_ = channel_dim < 0 ? channel_dim + rank : channel_dim;
  channels_ = main.size(channel_dim_);
}

void Checks::reachable(const char* name, const Tensor& tensor) const {
  const Device device = device_of(tensor), expected = device_of(main_);
  if (device.type != expected.type || (!main_.is_cpu() && device.index != expected.index)) {
    fail(name, " must be on the device of ", name_, ", ", device_name(main_), ", but is on ",
         device_name(tensor));
  }
  const auto [needed, available] = storage_use(tensor);
  if (needed > available) {
    fail(name, " of shape ", shape_text(tensor), " needs ", needed, " bytes of storage, but has ",
         available, ": it has been freed or shrunk");
  }
}

void Checks::like_main(const char* name, const Tensor& tensor) const {
  if (!tensor.sizes().equals(main_.sizes())) {
    fail(name, " must have the shape of ", name_, ", ", shape_text(main_), ", but got ",
         shape_text(tensor));
  }
  if (dtype_of(tensor) != output_dtype()) {
    fail(name, " must have the dtype of ", widens_ ? "the output" : name_, ", ",
         dtype_name(output_dtype()), ", but got ", dtype_name(tensor));
  }
  reachable(name, tensor);
}

void Checks::like_main(const char* name, const OptionalTensor& tensor) const {
  if (tensor) like_main(name, *tensor);
}

std::string Checks::data_format_hint(int64_t length) const {
  const int64_t last = main_.dim() - 1;
  const std::string has = " has " + std::to_string(length) + ": ";
  if (channel_dim_ != 1 && main_.size(1) == length) {
    return ". Axis 1" + has + "did you mean data_format=\"NCHW\" (channel_dim=1)?";
  }
  if (channel_dim_ != last && main_.size(last) == length) {
    return ". The last axis" + has + "did you mean data_format=\"NHWC\" (channel_dim=-1)?";
  }
  for (int64_t axis = 0; axis <= last; ++axis) {
    if (main_.size(axis) == length) {
      return ". Axis " + std::to_string(axis) + has +
             "data_format takes channels on axis 1 (\"NCHW\") or the last (\"NHWC\")";
    }
  }
  return "";
}

void Checks::one_value_a_channel(const char* name, const Tensor& tensor) const {
  if (tensor.dim() != 1 || tensor.size(0) != channels_) {
    fail(name, " must have shape (", channels_, ",), one value a channel on axis ", channel_dim_,
         " of ", name_, " ", shape_text(main_), ", but got ", shape_text(tensor),
         tensor.dim() == 1 ? data_format_hint(tensor.size(0)) : "");
  }
}

void Checks::is_parameter(const char* name, const Tensor& tensor) const {
  const auto dtype = dtype_of(tensor);
  if (dtype != DType::kFloat32 && dtype != dtype_) {
    fail(name, " must have dtype float32 or that of ", name_, ", ", dtype_name(dtype_),
         ", but got ", dtype_name(tensor));
  }
  reachable(name, tensor);
}

ChannelVector Checks::channel_vector(const char* name, const Tensor& tensor) const {
  one_value_a_channel(name, tensor);
  is_parameter(name, tensor);
  return readable_vector(tensor);
}

ChannelVector Checks::channel_vector(const char* name, const OptionalTensor& tensor) const {
  return tensor ? channel_vector(name, *tensor) : ChannelVector{};
}

ChannelMatrix Checks::channel_matrix(const char* name, const OptionalTensor& tensor) const {
  if (!tensor) return {};
  const int64_t rank = tensor->dim(), samples = main_.size(0);
  const bool has_rows = rank == 1 || (rank == 2 && tensor->size(0) == samples);
  if (!has_rows || tensor->size(rank - 1) != channels_) {
    fail(name, " must have shape (", channels_, ",) or (", samples, ", ", channels_,
         "), one value a channel on axis ", channel_dim_, " of ", name_, " ", shape_text(main_),
         ", but got ", shape_text(*tensor),
         has_rows ? data_format_hint(tensor->size(rank - 1)) : "");
  }
  is_parameter(name, *tensor);
  return readable_matrix(*tensor);
}

ChannelMatrix Checks::slopes(const OptionalTensor& tensor, Activation activation,
                             bool by_sample) const {
  if (!tensor) return {};
  if (activation != Activation::kLeakyRelu) {
    fail("a tensor for negative_slope needs the activation leaky_relu (3)");
  }
  if (by_sample && tensor->dim() == 2) return channel_matrix("negative_slope", tensor);
  if (tensor->dim() != 1 || (tensor->size(0) != 1 && tensor->size(0) != channels_)) {
    fail("negative_slope must have shape (1,) or (", channels_, ",), but got ",
         shape_text(*tensor));
  }
  is_parameter("negative_slope", *tensor);
  return readable_matrix(*tensor);
}

ChannelMatrix Checks::group_statistic(const char* name, const Tensor& tensor,
                                      int64_t groups) const {
  const auto dtype = dtype_of(tensor);
  const bool fits =
      tensor.dim() == 2 && tensor.size(0) == main_.size(0) && tensor.size(1) == groups;
  if (!fits || !dtype || !is_float(*dtype)) {
    fail(name, " must be a float tensor of shape (", main_.size(0), ", ", groups, "), but got ",
         dtype_name(tensor), " of shape ", shape_text(tensor));
  }
  reachable(name, tensor);
  return readable_matrix(tensor);
}

int64_t Checks::groups(int64_t value) const {
  if (channel_dim_ == 0) fail("channel_dim must not be 0, which is the batch");
  if (value < 1 || channels_ % value != 0) {
    fail("num_groups must be positive and divide the ", channels_, " channels on axis ",
         channel_dim_, " of ", name_, " ", shape_text(main_),
         " (data_format chooses the axis), but got ", value);
  }
  return value;
}

void Checks::y_tells_slope(bool has_other_source, Activation activation,
                           double negative_slope) const {
  if (has_other_source || !output_tells_slope(activation, negative_slope)) {
    fail("y is only accepted in place of side_input, and where it tells the slope");
  }
}

ChannelVector Checks::reserve(const char* name, const Tensor& tensor) const {
  if (dtype_of(tensor) != DType::kFloat64) return channel_vector(name, tensor);
  one_value_a_channel(name, tensor);
  reachable(name, tensor);
  return readable_vector(tensor);
}

ChannelVector Checks::statistic(const char* name, const Tensor& tensor, int64_t channels) const {
  const auto dtype = dtype_of(tensor);
  if (tensor.dim() != 1 || tensor.numel() != channels || !dtype || !is_float(*dtype)) {
    fail(name, " must be a float tensor of shape (", channels, ",), but got ", dtype_name(tensor),
         " of shape ", shape_text(tensor));
  }
  reachable(name, tensor);
  return readable_vector(tensor);
}

RunningStats Checks::running_stats(const Tensor& mean, const Tensor& variance,
                                   const OptionalTensor& batches, std::optional<double> momentum,
                                   bool guarded, int64_t channels) const {
  statistic("running_mean", mean, channels);
  statistic("running_var", variance, channels);
  RunningStats running{writable_vector(mean),
                       writable_vector(variance),
                       {},
                       finite("momentum", momentum.value_or(0)),
                       guarded};
  if (channels > 1 && (running.mean.stride == 0 || running.variance.stride == 0)) {
    fail("running_mean and running_var must have their own memory for each channel, ",
         "but got an expanded tensor");
  }
  if (batches) {
    const auto dtype = dtype_of(*batches);
    single_value("num_batches_tracked", *batches,
                 dtype && is_float(*dtype) ? *dtype : DType::kInt64);
    running.batches.value = {batches->mutable_data_ptr(), 1, *dtype};
  } else if (!momentum) {
    fail("num_batches_tracked is None, but momentum=None needs it");
  }
  return running;
}

const double* Checks::gathered_rows(const char* name, const Tensor& tensor,
                                    int64_t row_size) const {
  if (tensor.dim() != 2 || tensor.size(1) != row_size || dtype_of(tensor) != DType::kFloat64 ||
      !tensor.is_contiguous()) {
    fail(name, " must be contiguous float64 of shape (ranks, ", row_size, "), but got ",
         dtype_name(tensor), " of shape ", shape_text(tensor));
  }
  reachable(name, tensor);
  return static_cast<const double*>(tensor.const_data_ptr());
}

void Checks::single_value(const char* name, const Tensor& tensor, DType dtype) const {
  if (tensor.numel() != 1 || dtype_of(tensor) != dtype) {
    fail(name, " must hold one ", dtype_name(dtype), " value, but got ", dtype_name(tensor),
         " of shape ", shape_text(tensor));
  }
  reachable(name, tensor);
}

void Checks::channels_fit_in_memory() const {
  if (channels_ > int64_t{1} << 40) {
    fail(name_, " has ", channels_, " channels, too many to keep a value for each in memory");
  }
}

int64_t Checks::radius(const char* name, int64_t value) const {
  if (value < 0) fail(name, " must be non-negative (0 or more), but got ", value);
  return value;
}

double Checks::finite(const char* name, double value) const {
  if (!std::isfinite(value)) fail(name, " must be finite, but got ", value);
  return value;
}

double Checks::epsilon(double value) const {
  if (!std::isfinite(value) || value < 0) {
    fail("epsilon must be finite and non-negative, but got ", value);
  }
  return value;
}

Activation Checks::activation(int64_t code) const {
  const auto activation = static_cast<Activation>(code);
  if (static_cast<int64_t>(activation) != code || !with_activation(activation, [](auto) {})) {
    fail("activation must be 0 (none), 1 (relu), 2 (relu6) or another code that docs/api.md ",
         "lists, but got ", code);
  }
  return activation;
}

ChannelVector readable_vector(const Tensor& tensor) {
  return {const_cast<void*>(tensor.const_data_ptr()), tensor.stride(0), *dtype_of(tensor)};
}

ChannelVector writable_vector(const Tensor& tensor) {
  return {tensor.mutable_data_ptr(), tensor.stride(0), *dtype_of(tensor)};
}

}  // namespace lrn_bn::ops
