// GRN's once-a-sample arithmetic, shared by every device. It stands in for a Group of core/group.h.
//
// With g a channel's L2 norm, m = mean(g) + epsilon, r = g / m, and p = sum(dy x) over the channel:
//   y  = x * gain + offset        gain = 1 + scale * r
//   dx = dy * gain + x * h / g    h = (scale * p - mean(scale p r)) / m
// As for torch's norm, the last term is 0 where g is.
#pragma once

#include "core/normalizer.h"

namespace lrn_bn {

template <class F>
class Response {
 public:
  LRN_BN_IN_KERNEL Response(const GroupNorm& norm, int64_t sample) : norm_(norm), sample_(sample) {}

  LRN_BN_IN_KERNEL int64_t size() const { return norm_.groups.size; }
  LRN_BN_IN_KERNEL int64_t first_channel() const { return sample_ * size(); }

  template <class Team>
  LRN_BN_IN_KERNEL void read_statistics(const Team& team) {
    use(static_cast<const double*>(norm_.variance.values.data), team);
  }

  template <class Team>
  LRN_BN_IN_KERNEL void take_statistics(const GroupNormArgs& args, const Moments* channels,
                                        const Team& team) {
    for (int64_t c = team.first(); c < size(); c += Team::kSize) {
      const auto [count, mean, m2] = channels[c];
      const double squares = m2 + count * mean * mean;
      args.variance[first_channel() + c] = squares == 0 ? 0 : squares * inverse_root<F>(squares);
    }
    use(args.variance, team);
  }

  LRN_BN_IN_KERNEL F factor() const { return 1; }
  LRN_BN_IN_KERNEL F leak(int64_t) const { return 0; }

  LRN_BN_IN_KERNEL Normalizer<F> normalizer(int64_t c) const {
    return {0, gain(c), static_cast<F>(norm_.offset.get_or(0, c, 0))};
  }

  // As a Group's. The terms for the scale hold p, which it finishes.
  template <class Team, class Set>
  LRN_BN_IN_KERNEL void finish_grad_sums(const GroupNormGradArgs& args, const Team& team,
                                         Set set) const {
    double* const p = args.scale_terms + first_channel();
    double sum = 0;
    for (int64_t c = team.first(); c < size(); c += Team::kSize) sum += scale(c) * p[c] * ratio(c);
    const double mean = team.sum(sum) * inverse<F>(static_cast<double>(size()));
    for (int64_t c = team.first(); c < size(); c += Team::kSize) {
      const double h = (scale(c) * p[c] - mean) * inverse_mean_;
      const double slope = lengths_[c] == 0 ? 0 : -h * inverse<F>(lengths_[c]);
      set(c, GradCorrection<F>{0, saturate<F>(slope)}, gain(c));
      p[c] *= ratio(c);
    }
  }

 private:
  template <class Team>
  LRN_BN_IN_KERNEL void use(const double* lengths, const Team& team) {
    lengths_ = lengths + first_channel();
    double sum = 0;
    for (int64_t c = team.first(); c < size(); c += Team::kSize) sum += lengths_[c];
    inverse_mean_ =
        inverse<F>(team.sum(sum) * inverse<F>(static_cast<double>(size())) + norm_.epsilon);
  }

  LRN_BN_IN_KERNEL double ratio(int64_t c) const { return lengths_[c] * inverse_mean_; }
  LRN_BN_IN_KERNEL double scale(int64_t c) const { return norm_.scale.get_or(0, c, 1); }
  LRN_BN_IN_KERNEL F gain(int64_t c) const { return static_cast<F>(1 + scale(c) * ratio(c)); }

  const GroupNorm& norm_;
  int64_t sample_;
  const double* lengths_ = nullptr;
  double inverse_mean_ = 0;
};

}  // namespace lrn_bn
