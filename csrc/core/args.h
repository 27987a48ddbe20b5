// What the kernels are given. Everything has been validated. The full-size tensors of one call
// share a dtype and a dense layout, are aligned to their element only, and outputs overlap nothing.
#pragma once

#include "core/activation.h"
#include "core/running_stats.h"

namespace lrn_bn {

// Channel c is normalised over [c - before, c + after]; both are already clipped to channels - 1.
struct LrnParameters {
  int64_t before;
  int64_t after;
  double bias;
  double alpha;
  double beta;
};

struct LrnArgs {
  Extent extent;  // never empty
  DType dtype;
  LrnParameters parameters;
  const void* x;
  void* y;
};

struct LrnGradArgs {
  Extent extent;  // never empty
  DType dtype;
  LrnParameters parameters;
  const void* dy;
  const void* x;
  const void* y;  // null: recompute it from x, unrounded
  void* dx;
};

struct ReluArgs {
  int64_t size;  // positive
  DType dtype;   // integers too
  const void* features;
  void* output;
};

struct ReluGradArgs {
  int64_t size;  // positive
  DType dtype;   // integers too
  const void* gradients;
  const void* features;
  void* output;
};

// In all batch norm arguments channels is positive, and an empty batch is {0, channels, 1}: its
// data pointers mean nothing, but its per-channel outputs must still be written.

// The first phase alone, for a layer that shares its statistics between processes.
struct MomentsArgs {
  Extent extent;
  DType dtype;
  const void* x;
  double* row;  // see write_moments
};

enum class Statistics : int32_t {
  kOfBatch,   // training: reduce x
  kGiven,     // inference: `mean` and `variance`
  kGathered,  // synchronised training: merge `gathered_moments`
};

struct BatchNormArgs {
  Extent extent;
  DType dtype;
  Activation activation;
  Statistics statistics;
  double epsilon;
  double average_factor;
  const void* x;
  const void* side_input;  // may be null
  void* y;                 // null: only the statistics are wanted
  ChannelVector scale;     // absent: 1
  ChannelVector offset;    // absent: 0
  ChannelVector mean;      // absent in training with an average factor of 1, as is `variance`
  ChannelVector variance;
  ChannelVector batch_mean;  // this and the next three are outputs, and may be absent
  ChannelVector batch_variance;
  ChannelVector reserve_mean;
  ChannelVector reserve_variance;
  const double* gathered_moments;  // kGathered only, as are the next two
  int64_t ranks;
  double* total_count;  // output
  double negative_slope;
  RunningStats running;  // moved by its momentum, unless the batch is empty
  bool tracks_biased_variance;
};

// dz below is the gradient of z, the value before the activation.
enum class GradPhases : int32_t {
  kTraining,       // sums of dz, then the dx that depends on them
  kInference,      // sums of dz, and dx = dz * scale / std
  kFrozen,         // that dx alone
  kSumsOnly,       // synchronised training before the collective: no dx
  kApplyGathered,  // and after it: the training dx from `gathered_sums`; `y` is null
};

struct BatchNormGradArgs {
  Extent extent;
  DType dtype;
  Activation activation;
  GradPhases phases;
  double epsilon;
  const void* dy;
  const void* x;
  const void* y;         // for an activation that is a mask; null: z is recomputed from x
  void* dz;              // the side input's gradient; may be null
  void* dx;              // null with kSumsOnly
  ChannelVector scale;   // absent: 1
  ChannelVector offset;  // absent: 0
  ChannelVector mean;
  ChannelVector variance;
  ChannelVector scale_grad;  // outputs of the phases that take sums
  ChannelVector offset_grad;
  double* sums;                 // kSumsOnly: output, [2][channels]
  const double* gathered_sums;  // kApplyGathered: [ranks][2][channels]
  int64_t ranks;
  const double* total_count;  // kApplyGathered
  double negative_slope;
  const void* side_input;  // may be null, and is where `y` is given
};

}  // namespace lrn_bn
