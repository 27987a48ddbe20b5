// Argument validation. Each message names the op and the argument, what it got and what it takes.
#pragma once

#include <sstream>
#include <stdexcept>

#include "core/args.h"
#include "ops/tensor_info.h"

namespace lrn_bn::ops {

// Checks an op's arguments against its main tensor.
class Checks {
 public:
  // For an elementwise op, which takes integers and any rank.
  Checks(const char* op, const char* name, const Tensor& main);
  // For an op on float channels.
  Checks(const char* op, const char* name, const Tensor& main, int64_t channel_dim,
         bool widens = false);

  DType dtype() const { return dtype_; }
  DType output_dtype() const { return widens_ ? statistics_dtype(dtype_) : dtype_; }
  int64_t channel_dim() const { return channel_dim_; }
  int64_t channels() const { return channels_; }

  template <class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    std::ostringstream message;
    message << op_ << ": ";
    (message << ... << parts);
    throw std::runtime_error(message.str());
  }

  // On the main tensor's device, with memory behind every element.
  void reachable(const char* name, const Tensor& tensor) const;
  // The same shape and device, and the output's dtype.
  void like_main(const char* name, const Tensor& tensor) const;
  void like_main(const char* name, const OptionalTensor& tensor) const;
  ChannelVector channel_vector(const char* name, const Tensor& tensor) const;
  ChannelVector channel_vector(const char* name, const OptionalTensor& tensor) const;
  // One value a channel, for all samples or for each.
  ChannelMatrix channel_matrix(const char* name, const OptionalTensor& tensor) const;
  // PReLU's: one value or one a channel, and that for each sample if `by_sample`.
  ChannelMatrix slopes(const OptionalTensor& tensor, Activation activation, bool by_sample) const;
  // One value a sample and group, of any float dtype.
  ChannelMatrix group_statistic(const char* name, const Tensor& tensor, int64_t groups) const;
  int64_t groups(int64_t value) const;
  void y_tells_slope(bool has_other_source, Activation activation, double negative_slope) const;
  // A statistic that an earlier op returned, which may also be float64.
  ChannelVector reserve(const char* name, const Tensor& tensor) const;
  // Of any float dtype.
  ChannelVector statistic(const char* name, const Tensor& tensor, int64_t channels) const;
  RunningStats running_stats(const Tensor& mean, const Tensor& variance,
                             const OptionalTensor& batches, std::optional<double> momentum,
                             bool guarded, int64_t channels) const;
  // One contiguous float64 row of `row_size` a rank.
  const double* gathered_rows(const char* name, const Tensor& tensor, int64_t row_size) const;
  void single_value(const char* name, const Tensor& tensor, DType dtype) const;

  // Even an empty tensor needs working memory for each channel.
  void channels_fit_in_memory() const;
  int64_t radius(const char* name, int64_t value) const;
  double finite(const char* name, double value) const;
  double epsilon(double value) const;
  Activation activation(int64_t code) const;

 private:
  void one_value_a_channel(const char* name, const Tensor& tensor) const;
  void is_parameter(const char* name, const Tensor& tensor) const;
  std::string data_format_hint(int64_t length) const;

  const char* op_;
  const char* name_;
  const Tensor& main_;
  bool widens_ = false;
  DType dtype_ = DType::kFloat32;
  int64_t channel_dim_ = 0;
  int64_t channels_ = 0;
};

// Views of a 1-D float tensor that has already been checked, or that the op allocated.
ChannelVector readable_vector(const Tensor& tensor);
ChannelVector writable_vector(const Tensor& tensor);

// Of a matrix that is the same for all samples.
inline ChannelVector first_row(const ChannelMatrix& matrix) {
  return {matrix.values.data, matrix.channel_stride, matrix.values.dtype};
}

}  // namespace lrn_bn::ops
