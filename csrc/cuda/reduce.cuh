// Per-channel sums in a fixed order. The blocks of one pass write partial sums, and each block of
// the next adds up those of its own channels. That repeats a little work from L2, and in return
// needs no launch in between, no atomic, and no memory that starts as zero.
#pragma once

#include "core/running_stats.h"
#include "cuda/launch.cuh"

namespace lrn_bn::cuda {

// Both directions of batch norm need two sums a channel.
template <class F>
struct alignas(2 * sizeof(F)) SumPair {
  F first;
  F second;
};

using Sums = SumPair<double>;

// Keeps what each addition rounds away, as float64 is slow on most GPUs.
template <class F>
class Accumulator {
 public:
  LRN_BN_DEVICE void add(const SumPair<F>& terms) {
    add(sums_.first, errors_.first, terms.first);
    add(sums_.second, errors_.second, terms.second);
  }

  template <class Result = F>
  LRN_BN_DEVICE SumPair<Result> total() const {
    return {total<Result>(sums_.first, errors_.first), total<Result>(sums_.second, errors_.second)};
  }

 private:
  static LRN_BN_DEVICE void add(F& sum, F& error, F term) {
    const F before = sum;
    sum += term;
    error += (before - sum) + term;
  }

  // An infinite sum has a NaN for its error.
  template <class Result>
  static LRN_BN_DEVICE Result total(F sum, F error) {
    return Result{sum} + Result{error == error ? error : 0};
  }

  SumPair<F> sums_ = {0, 0};
  SumPair<F> errors_ = {0, 0};
};

// A tensor of partial sums, to be added over `outer` and `inner`. It may be empty.
template <class F>
struct Partials {
  SumPair<F>* data;
  Extent extent;

  // Of several that lie one after another.
  LRN_BN_HOST_DEVICE Partials later(int64_t count) const {
    return {data + count * extent.size(), extent};
  }
};

template <class F>
Partials<F> no_partials(int64_t channels) {
  return {nullptr, {0, channels, 1}};
}

template <class F>
constexpr size_t kTeamSumBytes = kBlock * sizeof(SumPair<F>);

// The sum over a block of whole warps, in thread 0.
template <class F>
LRN_BN_DEVICE SumPair<F> block_sum(SumPair<F> sums, SumPair<F>* shared) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    sums.first += __shfl_down_sync(kWholeWarp, sums.first, distance);
    sums.second += __shfl_down_sync(kWholeWarp, sums.second, distance);
  }
  if (threadIdx.x % kWarp == 0) shared[threadIdx.x / kWarp] = sums;
  __syncthreads();
  Accumulator<F> all;
  if (threadIdx.x == 0) {
#pragma unroll 1
    for (unsigned warp = 0; warp < blockDim.x / kWarp; ++warp) all.add(shared[warp]);
  }
  return all.total();
}

// Adds a channel's partial sums number first, first + stride, and so on.
template <class F>
LRN_BN_DEVICE SumPair<F> add_partials(const Partials<F>& partials, int64_t channel, int first,
                                      int stride) {
  constexpr int kInFlight = 8;
  const Extent& extent = partials.extent;
  const int inner = static_cast<int>(extent.inner);  // only small planes keep their own sums
  const int outer_step = stride / inner, inner_step = stride % inner;
  int64_t outer = first / inner;
  int index = first % inner;
  Accumulator<F> sums;
#pragma unroll 1
  while (outer < extent.outer) {
    SumPair<F> loaded[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      loaded[i] = {0, 0};
      if (outer < extent.outer) {
        loaded[i] = partials.data[(outer * extent.channels + channel) * inner + index];
      }
      index += inner_step;
      outer += outer_step + (index >= inner);
      if (index >= inner) index -= inner;
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) sums.add(loaded[i]);
  }
  return sums.total();
}

// For `count` channels from `first` on, wrapping round: a team adds up each one's partial sums, and
// then thread i calls finish(channel, sums) for the ith. The whole block must call this.
template <class F, class Finish>
LRN_BN_DEVICE void finish_in_block(const Partials<F>& partials, int64_t first, int count,
                                   SumPair<F>* shared, Finish finish) {
  const int thread = threadIdx.x, member = thread / count;
  int64_t channel = first + thread % count;
  if (channel >= partials.extent.channels) channel -= partials.extent.channels;
  Accumulator<F> sums;
  if (partials.data != nullptr) {
    const int team = smaller<int>(blockDim.x / count, kWarp);
    if (member < team) shared[thread] = add_partials(partials, channel, member, team);
    __syncthreads();
#pragma unroll 1
    for (int i = 0; member == 0 && i < team; ++i) sums.add(shared[thread + i * count]);
  }
  if (member == 0) finish(channel, sums.template total<double>());
}

template <class F, class Finish>
__global__ void __launch_bounds__(kBlock)
    finish_kernel(Partials<F> partials, int channels_per_block, Finish finish) {
  const int64_t first = int64_t{blockIdx.x} * channels_per_block;
  const int count = smaller<int64_t>(partials.extent.channels - first, channels_per_block);
  finish_in_block(partials, first, count, shared_memory<SumPair<F>>(),
                  [&](int64_t channel, const Sums& sums) { finish(channel, sums, true); });
}

// Where no pass follows: calls finish(channel, sums, true) once for each channel.
template <class F, class Finish>
void finish_channels(const Partials<F>& partials, const Finish& finish, Context& context) {
  const int per_block = partials.extent.values_per_channel() > 64 ? kBlock / kWarp : kWarp;
  const Grid grid = {ceil_div(partials.extent.channels, per_block), kBlock, kTeamSumBytes<F>};
  launch(finish_kernel<F, Finish>, grid, context, partials, per_block, finish);
}

}  // namespace lrn_bn::cuda
