// Group norm's once-a-group arithmetic, shared by every device. F is the compute type.
//
// With d = x - mean, s = rsqrt(variance + epsilon) and n values a group:
//   z  = d * gain + offset                          gain = scale * s
//   dx = (dz * scale - mean_dz - d * slope) * s     mean_dz = sum(scale dz) / n
//                                                   slope = s^2 sum(scale dz d) / n
// The scale differs within a group and may be 0, so it cannot be factored out as in batch norm.
//
// A `Team` shares a group's channels: a member takes first(), first() + kSize and so on, and
// sum(value) gives each of them the total.
#pragma once

#include "core/normalizer.h"

namespace lrn_bn {

// From the moments of its channels, which have equal counts. Exact for a constant group.
template <class F, class Team>
LRN_BN_IN_KERNEL Moments group_moments(const Moments* channels, int64_t size, const Team& team) {
  const double count = channels[0].count, shift = channels[0].mean;
  double sum = 0, m2 = 0;
  for (int64_t c = team.first(); c < size; c += Team::kSize) sum += channels[c].mean - shift;
  const double mean = shift + team.sum(sum) * inverse<F>(static_cast<double>(size));
  for (int64_t c = team.first(); c < size; c += Team::kSize) {
    const double deviation = channels[c].mean - mean;
    m2 += channels[c].m2 + count * deviation * deviation;
  }
  return {count * size, mean, team.sum(m2)};
}

// One group of one sample. Its channels are counted from its first.
template <class F>
class Group {
 public:
  LRN_BN_IN_KERNEL Group(const GroupNorm& norm, int64_t index)
      : norm_(norm),
        index_(index),
        sample_(index / norm.groups.in_sample()),
        in_sample_(index - sample_ * norm.groups.in_sample()) {}

  LRN_BN_IN_KERNEL int64_t size() const { return norm_.groups.size; }
  // Among the tensor's channels.
  LRN_BN_IN_KERNEL int64_t first_channel() const { return index_ * size(); }

  template <class Team>
  LRN_BN_IN_KERNEL void read_statistics(const Team&) {
    use(norm_.mean.get_or(sample_, in_sample_, 0), norm_.variance.get_or(sample_, in_sample_, 0));
  }

  template <class Team>
  LRN_BN_IN_KERNEL void take_statistics(const GroupNormArgs& args, const Moments* channels,
                                        const Team& team) {
    const Moments moments = group_moments<F>(channels, size(), team);
    // Squares that overflowed would quietly give the offset.
    const double variance = (is_finite(moments.m2) ? moments.m2 : NAN) * inverse<F>(moments.count);
    if (team.first() == 0) {
      args.mean[index_] = moments.mean;
      args.variance[index_] = variance;
    }
    use(moments.mean, variance);
  }

  LRN_BN_IN_KERNEL F factor() const { return saturate<F>(inverse_std_); }

  LRN_BN_IN_KERNEL F leak(int64_t c) const {
    return static_cast<F>(value(norm_.slopes, c, norm_.negative_slope));
  }

  LRN_BN_IN_KERNEL Normalizer<F> normalizer(int64_t c) const {
    const double gain = static_cast<double>(scale(c)) * factor();
    return make_normalizer<F>(mean_, padded_variance_, gain, value(norm_.offset, c, 0));
  }

  // The terms for the scale and the offset hold sum(dz d) and sum(dz). It finishes the former, and
  // calls set(c, correction, weight) for each of the member's channels.
  template <class Team, class Set>
  LRN_BN_IN_KERNEL void finish_grad_sums(const GroupNormGradArgs& args, const Team& team,
                                         Set set) const {
    const double remainder = mean_remainder<F>(mean_);
    GradSums sums = {0, 0};
    for (int64_t c = team.first(); c < size(); c += Team::kSize) {
      const double dz = args.offset_terms[first_channel() + c], weight = current_scale(c);
      double& dz_centered = args.scale_terms[first_channel() + c];
      if (remainder != 0) dz_centered -= remainder * dz;
      sums.dz += weight * dz;
      sums.dz_centered += weight * dz_centered;
      dz_centered *= inverse_std_;
    }
    sums = {team.sum(sums.dz), team.sum(sums.dz_centered)};
    const double count = static_cast<double>(norm_.groups.sample.values_per_channel() * size());
    const GradCorrection<F> correction = make_correction<F>(sums, count, inverse_std_, remainder);
    for (int64_t c = team.first(); c < size(); c += Team::kSize)
      set(c, correction, current_scale(c));
  }

 private:
  LRN_BN_IN_KERNEL F scale(int64_t c) const { return static_cast<F>(value(norm_.scale, c, 1)); }

  LRN_BN_IN_KERNEL F current_scale(int64_t c) const {
    return static_cast<F>(value(norm_.current_scale, c, scale(c)));
  }

  LRN_BN_IN_KERNEL void use(double mean, double variance) {
    mean_ = mean;
    padded_variance_ = rounded_variance<F>(variance) + norm_.epsilon;
    inverse_std_ = inverse_root<F>(padded_variance_);
  }

  LRN_BN_IN_KERNEL double value(const ChannelMatrix& matrix, int64_t c, double if_absent) const {
    return matrix.get_or(sample_, in_sample_ * size() + c, if_absent);
  }

  const GroupNorm& norm_;
  int64_t index_;
  int64_t sample_;
  int64_t in_sample_;
  double mean_ = 0;
  double padded_variance_ = 0;
  double inverse_std_ = 0;
};

}  // namespace lrn_bn
