// Per-channel sums in a fixed order. The blocks of one pass write partial sums, and each block of
// the next adds up those of its own channels. That repeats a little work from L2, and in return
// needs no launch in between, no atomic, and no memory that starts as zero.
#pragma once

#include "core/running_stats.h"
#include "cuda/divisor.cuh"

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

constexpr int kPartialsInFlight = 8;

// A tensor of partial sums, to be added over `outer` and `inner`. It may be empty.
template <class F>
struct Partials {
  SumPair<F>* data;
  Extent extent;
  Divisor inner;  // only small planes keep their own sums
  int terms;      // of each channel
  int team;       // the threads that can read them in one trip

  Partials(SumPair<F>* data, const Extent& extent)
      : data(data),
        extent(extent),
        inner(extent.inner),
        terms(static_cast<int>(extent.values_per_channel())),
        team(smaller<int64_t>(ceil_div(terms, kPartialsInFlight), kWarp)) {}

  // Of several that lie one after another.
  LRN_BN_HOST_DEVICE Partials later(int64_t count) const {
    Partials moved = *this;
    moved.data += count * extent.size();
    return moved;
  }
};

template <class F>
Partials<F> no_partials(int64_t channels) {
  return {nullptr, {0, channels, 1}};
}

// In place of Partials, where it is known when compiling that there are none.
struct NoPartials {};

template <class F>
constexpr size_t kTeamSumBytes = kBlock * sizeof(SumPair<F>);

// The sum over a warp, in its first lane.
template <class F>
LRN_BN_DEVICE SumPair<F> warp_sum(SumPair<F> sums) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    sums.first += __shfl_down_sync(kWholeWarp, sums.first, distance);
    sums.second += __shfl_down_sync(kWholeWarp, sums.second, distance);
  }
  return sums;
}

// The sum over `team` neighbouring threads, in each of them. That is a power of two, up to a warp.
template <class F>
LRN_BN_DEVICE SumPair<F> team_sum(SumPair<F> sums, int team) {
#pragma unroll 1
  for (int flipped = 1; flipped < team; flipped *= 2) {
    sums.first += __shfl_xor_sync(kWholeWarp, sums.first, flipped);
    sums.second += __shfl_xor_sync(kWholeWarp, sums.second, flipped);
  }
  return sums;
}

// The sum over a block of whole warps, in thread 0.
template <class F>
LRN_BN_DEVICE SumPair<F> block_sum(SumPair<F> sums, SumPair<F>* shared) {
  sums = warp_sum(sums);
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
LRN_BN_DEVICE Accumulator<F> add_partials(const Partials<F>& partials, int64_t channel, int first,
                                          int stride) {
  const SumPair<F>* const own = partials.data + channel * partials.extent.inner;
  const int64_t gap = (partials.extent.channels - 1) * partials.extent.inner;
  Accumulator<F> sums;
#pragma unroll 1
  for (; first < partials.terms; first += kPartialsInFlight * stride) {
    SumPair<F> loaded[kPartialsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kPartialsInFlight; ++i) {
      const int term = first + i * stride;
      if (term >= partials.terms) break;
      loaded[i] = own[term + partials.inner.quotient(term) * gap];
    }
#pragma unroll
    for (int i = 0; i < kPartialsInFlight; ++i) sums.add(loaded[i]);
  }
  return sums;
}

// Some channels from `first` on, wrapping round.
struct ChannelRun {
  int64_t first;
  int count;
  int64_t channels;

  LRN_BN_DEVICE int64_t operator[](int index) const {
    return first + index < channels ? first + index : first + index - channels;
  }
};

// Thread i gets the sums of the run's ith channel. The whole block must call this.
template <class F>
LRN_BN_DEVICE Sums add_in_block(const Partials<F>& partials, const ChannelRun& run,
                                SumPair<F>* shared) {
  const int thread = threadIdx.x;
  Accumulator<F> sums;
  if (partials.team <= 1 || 2 * run.count > static_cast<int>(blockDim.x)) {
    if (thread < run.count) sums = add_partials(partials, run[thread], 0, 1);
    return sums.template total<double>();
  }
  const int shift = 32 - __clz(run.count - 1), index = thread & ((1 << shift) - 1);
  const int member = thread >> shift, team = smaller<int>(blockDim.x >> shift, partials.team);
  if (member < team && index < run.count) {
    sums = add_partials(partials, run[index], member, team);
    shared[thread] = sums.total();
  }
  __syncthreads();
  if (thread < run.count) {
#pragma unroll 1
    for (int i = 1; i < team; ++i) sums.add(shared[thread + (i << shift)]);
  }
  return sums.template total<double>();
}

template <class F>
LRN_BN_DEVICE Sums add_in_block(NoPartials, const ChannelRun&, SumPair<F>*) {
  return {0, 0};
}

// A `Finish` has fetch(channel, writes), which only starts loads, and finish(fetched, channel,
// sums, writes). Thread i hands on(result) what that gives for the run's ith channel. Loads
// that meanwhile() starts travel during that arithmetic, and hold up none that it needs.
template <class Earlier, class F, class Finish, class Writes, class Meanwhile, class HandOn>
LRN_BN_DEVICE void finish_in_block(const Earlier& partials, const ChannelRun& run,
                                   SumPair<F>* shared, const Finish& finish, Writes writes_for,
                                   Meanwhile meanwhile, HandOn hand_on) {
  const bool has_channel = static_cast<int>(threadIdx.x) < run.count;
  const int64_t channel = run[threadIdx.x];
  const bool writes = writes_for(channel);
  decltype(finish.fetch(channel, writes)) fetched = {};
  if (has_channel) fetched = finish.fetch(channel, writes);
  const Sums sums = add_in_block(partials, run, shared);
  meanwhile();
  if (has_channel) hand_on(finish.finish(fetched, channel, sums, writes));
}

template <class F, class Finish>
__global__ void __launch_bounds__(kBlock, 1)
    finish_kernel(Partials<F> partials, int channels_per_block, Finish finish) {
  const int64_t first = int64_t{blockIdx.x} * channels_per_block;
  const int64_t channels = partials.extent.channels;
  const int count = smaller<int64_t>(channels - first, channels_per_block);
  finish_in_block(
      partials, {first, count, channels}, shared_memory<SumPair<F>>(), finish,
      [](int64_t) { return true; }, [] {}, [](const auto&) {});
}

// Where no pass follows: finishes each channel once.
template <class F, class Finish>
void finish_channels(const Partials<F>& partials, const Finish& finish, Context& context) {
  const int per_block = partials.terms > 64 ? kBlock / kWarp : kWarp;
  const Grid grid = {ceil_div(partials.extent.channels, per_block), kBlock, kTeamSumBytes<F>};
  launch(finish_kernel<F, Finish>, grid, context, partials, per_block, finish);
}

struct Nothing {};

// A `Finish` that only calls step(channel, sums).
template <class Step>
struct ForEachChannel {
  Step step;

  LRN_BN_DEVICE Nothing fetch(int64_t, bool) const { return {}; }

  LRN_BN_DEVICE Nothing finish(Nothing, int64_t channel, const Sums& sums, bool) const {
    step(channel, sums);
    return {};
  }
};

template <class F, class Step>
void for_each_channel(const Partials<F>& partials, const Step& step, Context& context) {
  finish_channels(partials, ForEachChannel<Step>{step}, context);
}

}  // namespace lrn_bn::cuda
