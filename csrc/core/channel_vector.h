// One value a channel, of any float dtype and stride, so that parameters need no conversion pass.
#pragma once

#include "core/convert.h"
#include "core/types.h"

namespace lrn_bn {

struct ChannelVector {
  void* data = nullptr;  // null: absent
  int64_t stride = 1;
  DType dtype = DType::kFloat32;

  LRN_BN_HOST_DEVICE bool present() const { return data != nullptr; }

  LRN_BN_HOST_DEVICE double get(int64_t channel) const {
    const int64_t at = channel * stride;
    if (dtype == DType::kFloat32) return static_cast<const float*>(data)[at];
    if (dtype == DType::kFloat64) return static_cast<const double*>(data)[at];
    if (dtype == DType::kFloat16) return to_float(static_cast<const Float16*>(data)[at]);
    return to_float(static_cast<const BFloat16*>(data)[at]);
  }

  LRN_BN_HOST_DEVICE double get_or(int64_t channel, double if_absent) const {
    return present() ? get(channel) : if_absent;
  }

  LRN_BN_HOST_DEVICE void set(int64_t channel, double value) const {
    const int64_t at = channel * stride;
    if (dtype == DType::kFloat32) {
      static_cast<float*>(data)[at] = static_cast<float>(value);
    } else if (dtype == DType::kFloat64) {
      static_cast<double*>(data)[at] = value;
    } else if (dtype == DType::kFloat16) {
      static_cast<Float16*>(data)[at] = to_float16(static_cast<float>(value));
    } else {
      static_cast<BFloat16*>(data)[at] = to_bfloat16(static_cast<float>(value));
    }
  }

  LRN_BN_HOST_DEVICE void set_if_present(int64_t channel, double value) const {
    if (present()) set(channel, value);
  }
};

// One value a sample and channel, or group. A stride of 0 gives all of them the same value.
struct ChannelMatrix {
  ChannelVector values;
  int64_t sample_stride = 0;
  int64_t channel_stride = 0;

  LRN_BN_HOST_DEVICE double get_or(int64_t sample, int64_t channel, double if_absent) const {
    return values.get_or(sample * sample_stride + channel * channel_stride, if_absent);
  }
};

}  // namespace lrn_bn
