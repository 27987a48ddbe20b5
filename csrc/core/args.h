// What the kernels are given. Everything has been validated. The full-size tensors of one call
// share a dense layout, are aligned to their element only, and outputs overlap nothing. They share
// a dtype too, unless the call `widens`: then only x and dx have it, and the others are in its
// compute type.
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

// The checksum is the sum of the parts, each of which takes a share of the bytes.
struct ChecksumArgs {
  int64_t bytes;
  const void* data;  // aligned to 16 bytes
  int64_t parts;     // positive
  uint64_t* sums;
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
  ChannelVector slopes;      // PReLU's, in place of negative_slope
  ChannelVector scale_copy;  // outputs, which may be absent
  ChannelVector offset_copy;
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
  ChannelVector slopes;    // PReLU's, in place of negative_slope
  double* slope_terms;     // output of the phases that take sums, [channels]; may be null
  // What dx is scaled by, where `scale` only gives z, as it did in the forward pass. May be absent.
  ChannelVector current_scale;
};

// The full-size tensors of a norm's forward pass, and of its backward pass.
struct OutputTensors {
  Activation activation;
  const void* x;
  const void* side_input;  // may be null
  void* y;
};

struct GradTensors {
  Activation activation;
  const void* dy;
  const void* x;           // null where it is not needed
  const void* y;           // for an activation that is a mask; null: z is recomputed from x
  const void* side_input;  // may be null, and is where `y` is given
  void* dz;                // the side input's gradient; may be null
  void* dx;                // may be null
};

// Samples lie one after another, and none is empty. Channel c of sample n is the tensor's channel
// n * sample.channels + c, and so for the groups.
struct Groups {
  int64_t samples;
  Extent sample;
  int64_t size;  // channels in a group

  LRN_BN_HOST_DEVICE int64_t in_sample() const { return sample.channels / size; }
  LRN_BN_HOST_DEVICE int64_t all_channels() const { return samples * sample.channels; }
  // As in channels first. The tensor is then also one sample with all the channels.
  LRN_BN_HOST_DEVICE bool are_contiguous() const { return sample.outer == 1; }
};

struct GroupNorm {
  Groups groups;
  DType dtype;
  double epsilon;
  double negative_slope;
  ChannelMatrix scale;   // absent: 1
  ChannelMatrix offset;  // absent: 0
  ChannelMatrix slopes;  // PReLU's, in place of negative_slope
  ChannelMatrix mean;    // by group, as is `variance`; absent: to be taken of x
  ChannelMatrix variance;
  ChannelMatrix current_scale;  // as in BatchNormGradArgs
  bool widens;
};

struct GroupNormArgs {
  GroupNorm norm;
  OutputTensors tensors;
  double* mean;  // outputs by group, where the norm has none
  double* variance;
};

// The terms are outputs, one for each of the tensor's channels.
struct GroupNormGradArgs {
  GroupNorm norm;
  GradTensors tensors;
  double* scale_terms;
  double* offset_terms;
  double* slope_terms;  // may be null
};

// GRN. A group is all of a sample's channels.
struct ResponseNorm {
  Groups groups;
  DType dtype;
  bool widens;
  double epsilon;
  ChannelVector scale;   // absent: 1
  ChannelVector offset;  // absent: 0
  const void* x;
};

struct ResponseNormArgs {
  ResponseNorm norm;
  void* y;
};

// The terms are outputs, one for each of the tensor's channels.
struct ResponseNormGradArgs {
  ResponseNorm norm;
  const void* dy;
  void* dx;
  double* scale_terms;
  double* offset_terms;
};

// What a pixel's channels are divided by.
enum class PixelDivisor : int32_t {
  kDeviation,   // layer norm: sqrt(variance + epsilon), after the mean is taken off
  kRms,         // sqrt(mean(x^2) + epsilon)
  kClampedRms,  // sqrt(max(mean(x^2), epsilon))
};

struct PixelNorm {
  Extent extent;  // never empty
  DType dtype;
  bool widens;
  PixelDivisor divisor;
  double epsilon;
  Activation activation;
  double negative_slope;
  ChannelVector scale;   // absent: 1
  ChannelVector offset;  // absent: 0
  const void* x;
};

struct PixelNormArgs {
  PixelNorm norm;
  void* y;
};

struct PixelNormGradArgs {
  PixelNorm norm;
  const void* dy;
  void* dx;
  ChannelVector scale_grad;
  ChannelVector offset_grad;
};

// Value i of a parameter's gradient is the sum of terms i, i + size, i + 2 * size and so on.
struct ParameterGrad {
  const double* terms;
  ChannelVector values;
  int64_t size;  // 0: there is none
};

struct ParameterGradsArgs {
  int64_t terms;  // of each
  ParameterGrad grads[3];
};

}  // namespace lrn_bn
