// Passes in which a team that is smaller than a block takes a whole plane.
#pragma once

#include "cuda/pass.cuh"
#include "cuda/plane_walk.cuh"

namespace lrn_bn::cuda {

template <class Pass>
LRN_BN_DEVICE typename Pass::Coefficients coefficients_of(const Pass& pass, unsigned channel) {
  const auto source = pass.source(0);
  return source.finish(source.fetch(channel, false), channel, {0, 0}, false);
}

template <class T, template <class> class Pass>
LRN_BN_DEVICE void run_on_channel(const typename PlaneWalk<T>::Plan& plan, unsigned channel,
                                  unsigned member, const Pass<T>& pass,
                                  const typename Pass<T>::Coefficients& coefficients,
                                  ThreadSums<T>& sums) {
  PlaneWalk<T> walk(plan, channel, 0, member);
  const LaneCoefficients<typename Pass<T>::Coefficients, 1> of_lanes = {{coefficients}};
  Batch<Code::kShort, T, PlaneWalk, Pass> batch;
  batch.load(walk, 0, pass);
  run_pass(walk, plan.schedule.steps, 0, pass, of_lanes, sums, batch);
}

// A team is a power of two, and at most a warp. Past the last channel it finds no packs.
template <class T, template <class> class Pass>
__global__ void __launch_bounds__(kBlock, kSweepBlocksPerMultiprocessor)
    small_planes_kernel(typename PlaneWalk<T>::Plan plan, Pass<T> pass, Sweep kind,
                        SumPair<Compute<T>>* partials) {
  const unsigned block = kind == Sweep::kBackwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  const unsigned member = threadIdx.x % plan.team;
  const unsigned channel = block * (kBlock / plan.team) + threadIdx.x / plan.team;
  const bool exists = channel < plan.extent.channels;
  ThreadSums<T> sums;
  run_on_channel(plan, channel, member, pass, coefficients_of(pass, exists ? channel : 0), sums);
  const auto write = [&](int set, const SumPair<Compute<T>>(&of_lane)[kPackSize<T>]) {
    const auto total = team_sum(PlaneWalk<T>::over_lanes(of_lane), plan.team);
    if (exists && member == 0) partials[set * plan.extent.channels + channel] = total;
  };
  if constexpr (Pass<T>::kSumming != Summing::kNone) write(0, sums.of_lane);
  if constexpr (Pass<T>::kSumming == Summing::kWithSlopes) {
    if (pass.sums_slopes) write(1, sums.of_slopes);
  }
}

// Whether each channel is one plane, too small to be worth a block.
inline bool has_small_lone_planes(const Extent& extent) {
  return extent.outer == 1 && extent.inner > 1 && extent.inner <= 1024 &&
         extent.channels <= INT32_MAX;
}

// Its inputs are whole packs.
template <class T, template <class> class Pass>
Partials<Compute<T>> sweep_small_planes(const Extent& extent, const Pass<T>& pass, Sweep kind,
                                        Context& context) {
  constexpr int kPacksOfAThread = 4;
  int team = 2;  // or a load would use half of a sector
  while (team < kWarp && team * kPacksOfAThread < PlaneWalk<T>::slots_in(extent)) team *= 2;
  constexpr int kSets =
      Pass<T>::kSumming == Summing::kNone ? 0 : 1 + (Pass<T>::kSumming == Summing::kWithSlopes);
  SumPair<Compute<T>>* const partials =
      kSets == 0 ? nullptr : scratch<SumPair<Compute<T>>>(context, kSets * extent.channels);
  launch(small_planes_kernel<T, Pass>, {ceil_div(extent.channels, kBlock / team)}, context,
         PlaneWalk<T>::plan(extent, Sweep::kForwards, team, 1), pass, kind, partials);
  return {partials, {kSets > 0, extent.channels, 1}};
}

}  // namespace lrn_bn::cuda
