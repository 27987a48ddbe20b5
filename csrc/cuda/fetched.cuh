// Per-channel values on their way from memory. A warp waits for a load only where it uses the
// value, so what is fetched first and converted later takes one trip, however many vectors there
// are.
#pragma once

#include "core/batch_norm_channel.h"
#include "cuda/pack.cuh"

namespace lrn_bn::cuda {

class FetchedValue {
 public:
  LRN_BN_DEVICE void fetch(const ChannelVector& vector, int64_t channel) {
    if (!vector.present()) return;
    const int64_t at = channel * vector.stride;
    if (vector.dtype == DType::kFloat32) {
      single_ = static_cast<const float*>(vector.data)[at];
    } else if (vector.dtype == DType::kFloat64) {
      wide_ = static_cast<const double*>(vector.data)[at];
    } else {
      narrow_ = static_cast<const uint16_t*>(vector.data)[at];
    }
  }

  LRN_BN_DEVICE double get_or(const ChannelVector& vector, double if_absent) const {
    if (!vector.present()) return if_absent;
    if (vector.dtype == DType::kFloat32) return single_;
    if (vector.dtype == DType::kFloat64) return wide_;
    return vector.dtype == DType::kFloat16 ? widen(Float16{narrow_}) : widen(BFloat16{narrow_});
  }

 private:
  double wide_ = 0;
  float single_ = 0;
  uint16_t narrow_ = 0;
};

// `read_channel`, in those two steps.
class FetchedChannel {
 public:
  template <class Args>
  LRN_BN_DEVICE void fetch(const Args& args, int64_t channel) {
    scale_.fetch(args.scale, channel);
    offset_.fetch(args.offset, channel);
    mean_.fetch(args.mean, channel);
    variance_.fetch(args.variance, channel);
  }

  template <class Args>
  LRN_BN_DEVICE ChannelValues get(const Args& args) const {
    return {scale_.get_or(args.scale, 1), offset_.get_or(args.offset, 0),
            mean_.get_or(args.mean, NAN), variance_.get_or(args.variance, NAN)};
  }

 private:
  FetchedValue scale_, offset_, mean_, variance_;
};

}  // namespace lrn_bn::cuda
