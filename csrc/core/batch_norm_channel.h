// Batch norm's once-a-channel arithmetic, shared by every device. F is the compute type.
//
// With d = x - mean, s = rsqrt(variance + epsilon) and n values a channel:
//   z  = d * gain + offset                      gain = scale * s, factor = current_scale * s
//   dx = (dz - mean_dz - d * slope) * factor    mean_dz = sum(dz) / n, slope = s^2 sum(dz d) / n
// Backward recomputes z for the activation's derivative, so both directions must take their
// coefficients from `normalizer` and evaluate z with the same operations.
#pragma once

#include "core/normalizer.h"

namespace lrn_bn {

// A channel's values of the arguments' vectors. Reading them is apart from the arithmetic, so that
// a GPU can have all of them in flight at once.
struct ChannelValues {
  double scale;
  double offset;
  double mean;  // NaN where absent, as is `variance`
  double variance;
};

template <class Args>
LRN_BN_HOST_DEVICE ChannelValues read_channel(const Args& args, int64_t channel) {
  return {args.scale.get_or(channel, 1), args.offset.get_or(channel, 0),
          args.mean.get_or(channel, NAN), args.variance.get_or(channel, NAN)};
}

LRN_BN_HOST_DEVICE MeanAndVariance read_running(const RunningStats& running, int64_t channel) {
  return {running.mean.get_or(channel, 0), running.variance.get_or(channel, 0)};
}

template <class F>
LRN_BN_HOST_DEVICE Normalizer<F> normalizer(const ChannelValues& values, double epsilon) {
  const double padded_variance = rounded_variance<F>(values.variance) + epsilon;
  const double gain = values.scale * inverse_root<F>(padded_variance);
  return make_normalizer<F>(values.mean, padded_variance, gain, values.offset);
}

template <class F>
LRN_BN_HOST_DEVICE F dx_factor(const ChannelValues& values, double current_scale, double epsilon) {
  return normalizer<F>({current_scale, 0, values.mean, values.variance}, epsilon).gain;
}

template <class F>
LRN_BN_HOST_DEVICE F dx_factor(const BatchNormGradArgs& args, int64_t channel,
                               const ChannelValues& values) {
  return dx_factor<F>(values, args.current_scale.get_or(channel, values.scale), args.epsilon);
}

// Writes a channel's statistics outputs, if `writes`. `moments` is read with Statistics::kOfBatch
// only.
template <class F>
LRN_BN_HOST_DEVICE Normalizer<F> finish_statistics(const BatchNormArgs& args, int64_t channel,
                                                   const ChannelValues& given,
                                                   const MeanAndVariance& running, Moments moments,
                                                   bool writes = true) {
  if (args.statistics == Statistics::kGathered) {
    moments = merge_ranks(args.gathered_moments, args.ranks, args.extent.channels, channel);
    if (writes && channel == 0) *args.total_count = moments.count;
  }
  double mean, variance, batch_mean, batch_variance;
  if (args.statistics == Statistics::kGiven) {
    mean = batch_mean = given.mean;
    variance = batch_variance = given.variance;
  } else if (moments.count == 0) {
    mean = variance = NAN;
    batch_mean = given.mean;
    batch_variance = given.variance;
  } else {
    // Squares that overflowed would quietly give the offset.
    const double m2 = is_finite(moments.m2) ? moments.m2 : NAN;
    mean = batch_mean = moments.mean;
    variance = m2 * inverse<F>(moments.count);
    batch_variance = m2 * inverse<F>(moments.count > 1 ? moments.count - 1 : 1);
    if (writes && args.running.mean.present()) {
      // Rounded as the op's results are, so that a separate update gives the same bits.
      const double tracked = args.tracks_biased_variance ? variance : batch_variance;
      update_channel(args.running, channel, args.running.momentum, running, static_cast<F>(mean),
                     static_cast<F>(tracked));
      if (channel == 0) args.running.batches.advance();
    }
    if (args.mean.present()) {
      const double f = args.average_factor;
      batch_mean = (1 - f) * given.mean + f * batch_mean;
      batch_variance = (1 - f) * given.variance + f * batch_variance;
    }
  }
  if (writes) {
    args.batch_mean.set_if_present(channel, batch_mean);
    args.batch_variance.set_if_present(channel, batch_variance);
    args.reserve_mean.set_if_present(channel, mean);
    args.reserve_variance.set_if_present(channel, variance);
    args.scale_copy.set_if_present(channel, given.scale);
    args.offset_copy.set_if_present(channel, given.offset);
  }
  return normalizer<F>({given.scale, given.offset, mean, variance}, args.epsilon);
}

LRN_BN_HOST_DEVICE bool takes_sums(GradPhases phases) {
  return phases != GradPhases::kFrozen && phases != GradPhases::kApplyGathered;
}

LRN_BN_HOST_DEVICE bool corrects_dx(GradPhases phases) {
  return phases == GradPhases::kTraining || phases == GradPhases::kApplyGathered;
}

LRN_BN_HOST_DEVICE bool reads_x(const BatchNormGradArgs& args) {
  return args.phases != GradPhases::kFrozen ||
         (args.activation != Activation::kNone && args.y == nullptr);
}

inline GradTensors tensors_of(const BatchNormGradArgs& args) {
  return {args.activation, args.dy, reads_x(args) ? args.x : nullptr, args.y, args.side_input,
          args.dz,         args.dx};
}

// Writes a channel's gradient outputs, if `writes`. `sums` is read where takes_sums, and the result
// means something where corrects_dx.
template <class F>
LRN_BN_HOST_DEVICE GradCorrection<F> finish_grad_sums(const BatchNormGradArgs& args,
                                                      int64_t channel, const ChannelValues& given,
                                                      GradSums sums, bool writes = true) {
  const int64_t channels = args.extent.channels;
  const double padded_variance = rounded_variance<F>(given.variance) + args.epsilon;
  const double remainder = mean_remainder<F>(given.mean);
  double count = static_cast<double>(args.extent.values_per_channel());
  const double inverse_std = inverse_root<F>(padded_variance);
  if (remainder != 0) sums.dz_centered -= remainder * sums.dz;
  if (writes && takes_sums(args.phases)) {
    // An empty batch has NaN statistics, and gradients of 0.
    args.scale_grad.set(channel, count == 0 ? 0 : sums.dz_centered * inverse_std);
    args.offset_grad.set(channel, sums.dz);
  }
  if (writes && args.phases == GradPhases::kSumsOnly) {
    args.sums[channel] = sums.dz;
    args.sums[channels + channel] = sums.dz_centered;
  }
  if (args.phases == GradPhases::kApplyGathered) {
    count = *args.total_count;
    sums = {0, 0};
    for (int64_t rank = 0; rank < args.ranks; ++rank) {
      sums.dz += args.gathered_sums[2 * rank * channels + channel];
      sums.dz_centered += args.gathered_sums[(2 * rank + 1) * channels + channel];
    }
  }
  if (!corrects_dx(args.phases) || count == 0) return {0, 0};
  return make_correction<F>(sums, count, inverse_std, remainder);
}

}  // namespace lrn_bn
