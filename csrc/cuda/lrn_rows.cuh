// LRN with a narrow window on channels-last data.
//
// The tensor is one flat run of packs, whatever the channel count. A warp takes 32 of them and
// passes neighbours around by shuffle. Its outermost threads only feed the others, and adjacent
// warps overlap by that much, so there is no shared memory and no barrier.
#pragma once

#include "cuda/lrn_math.cuh"

namespace lrn_bn::cuda {

template <class T, int kRadius, LrnInputs kInputs>
struct RowTiling {
  static constexpr bool kGrad = kInputs != LrnInputs::kX;
  static constexpr int kLanes = kPackSize<T>;
  static constexpr int kHaloThreads = ceil_div(kGrad ? 2 * kRadius : kRadius, kLanes);
  static constexpr int kTile = (kWarp - 2 * kHaloThreads) * kLanes;  // elements a warp writes
  // More would take the registers of a fifth resident block, and the warps keep enough in flight.
  static constexpr int kTilesPerWarp = kGrad ? 1 : 2;
  static constexpr int kTensors = static_cast<int>(kInputs);
};

// For each lane, the sum of `values` over its window. `channel` is that of lane 0.
template <int kRadius, int kLanes>
LRN_BN_DEVICE void row_window_sums(const float (&values)[kLanes], int before, int after,
                                   int channel, int channels, float (&sums)[kLanes]) {
  float padded[kLanes + 2 * kRadius];
  float* const line = padded + kRadius;
#pragma unroll
  for (int lane = 0; lane < kLanes; ++lane) sums[lane] = line[lane] = values[lane];
#pragma unroll
  for (int d = 0; d < kRadius; ++d) {
    line[-1 - d] = __shfl_up_sync(kWholeWarp, values[kLanes - 1 - d % kLanes], d / kLanes + 1);
    line[kLanes + d] = __shfl_down_sync(kWholeWarp, values[d % kLanes], d / kLanes + 1);
  }
  if (channels % kLanes == 0) {
    // A pack lies within one pixel, so only its neighbours can be another pixel's.
#pragma unroll
    for (int d = 0; d < kRadius; ++d) {
      if (channel <= d) line[-1 - d] = 0;
      if (channel + kLanes + d >= channels) line[kLanes + d] = 0;
    }
    if (before == kRadius && after == kRadius) {
      // Neighbouring windows share their pairs.
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) {
        const int first_pair = lane - kRadius + ((lane - kRadius) & 1);
        sums[lane] = line[first_pair == lane - kRadius ? lane + kRadius : lane - kRadius];
#pragma unroll
        for (int i = 0; i < kRadius; ++i)
          sums[lane] += line[first_pair + 2 * i] + line[first_pair + 2 * i + 1];
      }
      return;
    }
#pragma unroll
    for (int d = 1; d <= kRadius; ++d) {
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) {
        if (d <= before) sums[lane] += line[lane - d];
        if (d <= after) sums[lane] += line[lane + d];
      }
    }
    return;
  }
#pragma unroll
  for (int lane = 0; lane < kLanes; ++lane) {
    const int below = smaller(before, channel), above = smaller(after, channels - 1 - channel);
#pragma unroll
    for (int d = 1; d <= kRadius; ++d) {
      if (d <= below) sums[lane] += line[lane - d];
      if (d <= above) sums[lane] += line[lane + d];
    }
    if (++channel == channels) channel = 0;
  }
}

template <int kRadius, class T, int kTensors>
LRN_BN_DEVICE Pack<T> lrn_of_pack(const LrnJob<T>& job, const Pack<T> (&packs)[kTensors],
                                  int channel) {
  constexpr int kLanes = kPackSize<T>;
  const int before = job.before, after = job.after, channels = job.extent.channels;
  float x[kLanes], terms[kLanes], sums[kLanes], results[kLanes];
#pragma unroll
  for (int lane = 0; lane < kLanes; ++lane) {
    x[lane] = widen(packs[0][lane]);
    terms[lane] = x[lane] * x[lane];
  }
  row_window_sums<kRadius>(terms, before, after, channel, channels, sums);
#pragma unroll
  for (int lane = 0; lane < kLanes; ++lane) {
    const float norm = job.math.norm(sums[lane]);
    const float power = job.math.quick_power(norm);
    if constexpr (kTensors == 1) {
      results[lane] = x[lane] * power;
    } else {
      const float dy = widen(packs[1][lane]);
      results[lane] = dy * power;
      float product = results[lane] * x[lane];
      if constexpr (kTensors == 3) product = dy * widen(packs[2][lane]);
      terms[lane] = product * approximate_reciprocal(norm);
    }
  }
  if constexpr (kTensors > 1) {
    row_window_sums<kRadius>(terms, after, before, channel, channels, sums);
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) {
      results[lane] = job.math.dx(results[lane], x[lane], sums[lane]);
    }
  }
  return narrow<T>(results);
}

template <class T, int kRadius, LrnInputs kInputs>
__global__ void __launch_bounds__(kBlock, kRadius <= 2 ? 4 : 3)
    lrn_rows_kernel(LrnJob<T> job, Inputs<T, static_cast<int>(kInputs)> inputs,
                    int channels_per_tile) {
  using Tiling = RowTiling<T, kRadius, kInputs>;
  constexpr int kTiles = Tiling::kTilesPerWarp, kHalo = Tiling::kHaloThreads;
  const int thread = threadIdx.x % kWarp, channels = job.extent.channels;
  const int64_t warp = int64_t{blockIdx.x} * (kBlock / kWarp) + threadIdx.x / kWarp;
  const int64_t first = warp * (kTiles * Tiling::kTile) + (thread - kHalo) * Tiling::kLanes;
  Spot spots[kTiles];
  Pack<T> packs[kTiles][Tiling::kTensors];
  if (first >= 0 && first + (kTiles - 1) * Tiling::kTile <= inputs.last_whole_pack) {
#pragma unroll
    for (int i = 0; i < kTiles; ++i) spots[i] = {first + i * Tiling::kTile, kAllLanes<T>};
    inputs.load_whole(spots, packs);
  } else {
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      spots[i] = spot_before<T>(first + i * Tiling::kTile, job.extent.outer * channels);
    }
    inputs.load_by_lane(spots, packs);
  }
  // The first warp's halo starts below 0.
  int channel = (first + int64_t{channels} * (kHalo * Tiling::kLanes)) % channels;
#pragma unroll
  for (int i = 0; i < kTiles; ++i) {
    const Pack<T> result = lrn_of_pack<kRadius>(job, packs[i], channel);
    if (within(thread - kHalo, kWarp - 2 * kHalo)) store(job.output, spots[i], result);
    channel += channels_per_tile;
    if (channel >= channels) channel -= channels;
  }
}

template <int kRadius, LrnInputs kInputs, class T>
void launch_lrn_rows(const LrnJob<T>& job, Context& context) {
  using Tiling = RowTiling<T, kRadius, kInputs>;
  const int64_t size = job.extent.size();
  Inputs<T, Tiling::kTensors> inputs;
  if constexpr (kInputs == LrnInputs::kXDyY) {
    inputs = make_inputs<T>(size, job.x, job.dy, job.y);
  } else if constexpr (kInputs == LrnInputs::kXDy) {
    inputs = make_inputs<T>(size, job.x, job.dy);
  } else {
    inputs = make_inputs<T>(size, job.x);
  }
  launch(lrn_rows_kernel<T, kRadius, kInputs>,
         {ceil_div(size, kBlock / kWarp * Tiling::kTilesPerWarp * Tiling::kTile)}, context, job,
         inputs, static_cast<int>(Tiling::kTile % job.extent.channels));
}

}  // namespace lrn_bn::cuda
