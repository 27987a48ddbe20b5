// A layer's running statistics, and the rules by which a batch moves them.
#pragma once

#include <cfloat>
#include <cmath>

#include "core/channel_vector.h"

namespace lrn_bn {

// The number of batches: one int64, or a float where all of a model's buffers have been averaged.
struct Counter {
  ChannelVector value;

  LRN_BN_HOST_DEVICE double get() const {
    return value.dtype == DType::kInt64 ? static_cast<double>(*integer()) : value.get(0);
  }

  LRN_BN_HOST_DEVICE void advance() const {
    if (!value.present()) return;
    if (value.dtype == DType::kInt64) {
      ++*integer();
    } else {
      value.set(0, value.get(0) + 1);
    }
  }

  LRN_BN_HOST_DEVICE int64_t* integer() const { return static_cast<int64_t*>(value.data); }
};

struct RunningStats {
  ChannelVector mean;  // absent: there are none
  ChannelVector variance;
  Counter batches;  // may be absent
  double momentum;
  bool guarded;  // statistics that are not finite leave their channel alone, unlike in torch
  // For a cumulative average: how many of the counted batches each channel has left out. May be
  // absent.
  ChannelVector skipped;
};

LRN_BN_HOST_DEVICE bool can_hold(const RunningStats& running, double mean, double variance) {
  const double largest = running.variance.dtype == DType::kFloat64 ? DBL_MAX : FLT_MAX;
  return fabs(mean) <= largest && fabs(variance) <= largest;
}

struct MeanAndVariance {
  double mean;
  double variance;
};

LRN_BN_HOST_DEVICE void update_channel(const RunningStats& running, int64_t channel, double weight,
                                       const MeanAndVariance& old, double mean, double variance) {
  if (running.guarded && !can_hold(running, mean, variance)) return;
  // A weight of 1 replaces the old values even where a loaded checkpoint holds NaN.
  if (weight != 1 || !running.guarded) {
    mean = (1 - weight) * old.mean + weight * mean;
    variance = (1 - weight) * old.variance + weight * variance;
  }
  running.mean.set(channel, mean);
  running.variance.set(channel, variance);
}

// An update on its own, for what a channel cannot decide alone while batch norm runs.
struct RunningStatsArgs {
  int64_t channels;  // may be 0
  RunningStats running;
  ChannelVector batch_mean;
  ChannelVector batch_variance;
  bool cumulative;            // weigh the batch by 1 / batches instead of the momentum
  const double* total_count;  // may be null; where it holds 0, nothing changes

  LRN_BN_HOST_DEVICE bool batch_is_empty() const {
    return total_count != nullptr && *total_count == 0;
  }

  LRN_BN_HOST_DEVICE bool takes(int64_t channel) const {
    return !running.guarded ||
           can_hold(running, batch_mean.get(channel), batch_variance.get(channel));
  }

  // Whether the batch counts even if no channel takes it. A cumulative average would be too small.
  LRN_BN_HOST_DEVICE bool always_counts() const { return !cumulative || channels == 0; }

  // The counter, as it must be read before it is advanced.
  LRN_BN_HOST_DEVICE double earlier_batches() const {
    return cumulative ? running.batches.get() : 0;
  }

  LRN_BN_HOST_DEVICE void update(int64_t channel, double earlier_batches) const {
    double weight = running.momentum;
    if (cumulative) {
      const double skipped = fmin(running.skipped.get_or(channel, 0), earlier_batches);
      running.skipped.set_if_present(channel, skipped + !takes(channel));
      weight = 1 / (earlier_batches - skipped + 1);
    }
    const MeanAndVariance old = {running.mean.get(channel), running.variance.get(channel)};
    update_channel(running, channel, weight, old, batch_mean.get(channel),
                   batch_variance.get(channel));
  }
};

}  // namespace lrn_bn
