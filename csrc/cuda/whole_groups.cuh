// Both passes of a group norm in one launch, where groups are contiguous and a block takes a whole
// one. Teams of warps take its channels in turn. The second pass finds its input in cache.
#pragma once

#include <optional>

#include "cuda/plane_teams.cuh"

namespace lrn_bn::cuda {

template <class T>
struct GroupPlan {
  typename PlaneWalk<T>::Plan forwards, backwards;
  int64_t groups;
  int size;  // channels in a group
  Divisor team;
  int teams;

  // None where several blocks a group would end sooner, even with their two more launches.
  static std::optional<GroupPlan> of(const Groups& groups) {
    constexpr int64_t kSmallestPlane = 16;
    const Extent extent = {1, groups.all_channels(), groups.sample.inner};
    if (!groups.are_contiguous() || groups.size > kBlock || extent.inner < kSmallestPlane)
      return {};
    GroupPlan best = with_warps(kBlock / kWarp, extent, groups.size);
    if (best.forwards.schedule.splits > 1 ||
        best_splitting(best.groups, best.steps(), wave_of_blocks(), 8, 2).splits > 1) {
      return {};
    }
    // Where groups are many, smaller blocks have fewer warps that pay the fixed costs of each.
    for (int warps = kBlock / kWarp / 2; warps > 0; warps /= 2) {
      const GroupPlan other = with_warps(warps, extent, groups.size);
      if (other.forwards.schedule.splits == 1 && other.time() < best.time() - best.time() / 4)
        best = other;
    }
    return best;
  }

  // At most so many in a block. Its walk is split only if a sum would be too long.
  static GroupPlan with_warps(int warps, const Extent& extent, int size) {
    const int teams = ceil_div(size, ceil_div(size, warps));
    const int team = kWarp * smaller<int64_t>(ceil_div(PlaneWalk<T>::slots_in(extent), 4 * kWarp),
                                              warps / teams);
    return {PlaneWalk<T>::plan(extent, Sweep::kSumming, team, 1),
            PlaneWalk<T>::plan(extent, Sweep::kBackwards, team, 1),
            extent.channels / size,
            size,
            Divisor(team),
            teams};
  }

  int threads() const { return teams * static_cast<int>(team.value()); }
  int64_t steps() const { return ceil_div(size, teams) * forwards.schedule.steps; }

  int64_t time() const {
    const int64_t resident = kSweepBlocksPerMultiprocessor * kBlock / threads();
    return ceil_div(groups, resident * multiprocessors()) * (steps() + kStepsToStartAndEnd);
  }

  // Each warp's sums of each of its channels, and as many for the slopes.
  LRN_BN_HOST_DEVICE int warp_sums() const { return size * (team.value() / kWarp); }
};

// `start` and `step` are as for groups_kernel. One warp runs start.group() before the first pass.
template <class T, template <class> class First, template <class> class Second, class Start,
          class Step>
__global__ void __launch_bounds__(kBlock, kSweepBlocksPerMultiprocessor)
    whole_groups_kernel(GroupPlan<T> plan, Start start, First<T> first, int sets, Step step,
                        Second<T> second) {
  const unsigned first_channel = blockIdx.x * plan.size, member = plan.team.remainder(threadIdx.x);
  const int team = plan.team.quotient(threadIdx.x), warps = plan.team.value() / kWarp;
  auto* const warp_sums = shared_memory<SumPair<Compute<T>>>();
  auto* const of_channel =
      reinterpret_cast<typename First<T>::Coefficients*>(warp_sums + sets * plan.warp_sums());
  if constexpr (!std::is_same_v<Start, Nothing>) {
    if (threadIdx.x < kWarp) start.group(blockIdx.x);
    __syncthreads();
  }
#pragma unroll 1
  for (int c = threadIdx.x; c < plan.size; c += blockDim.x) {
    of_channel[c] = coefficients_of(first, first_channel + c);
  }
  __syncthreads();
#pragma unroll 1
  for (int c = team; c < plan.size; c += plan.teams) {
    ThreadSums<T> sums;
    run_on_channel(plan.forwards, first_channel + c, member, first, of_channel[c], sums);
    const auto keep = [&](int set, const SumPair<Compute<T>>(&of_lane)[kPackSize<T>]) {
      const auto total = warp_sum(PlaneWalk<T>::over_lanes(of_lane));
      if (member % kWarp == 0)
        warp_sums[set * plan.warp_sums() + c * warps + member / kWarp] = total;
    };
    keep(0, sums.of_lane);
    if (First<T>::kSumming == Summing::kWithSlopes && sets > 1) keep(1, sums.of_slopes);
  }
  __syncthreads();
#pragma unroll 1
  for (int c = threadIdx.x; c < plan.size; c += blockDim.x) {
#pragma unroll 1
    for (int set = 0; set < sets; ++set) {
      Accumulator<Compute<T>> sums;
      for (int warp = 0; warp < warps; ++warp)
        sums.add(warp_sums[set * plan.warp_sums() + c * warps + warp]);
      step.channel(set, 0, first_channel + c, sums.template total<double>());
    }
  }
  __syncthreads();
  if (threadIdx.x < kWarp) step.group(blockIdx.x);
  __syncthreads();
#pragma unroll 1
  for (int c = plan.size - 1 - team; c >= 0; c -= plan.teams) {
    ThreadSums<T> none;
    const auto coefficients = coefficients_of(second, first_channel + c);
    run_on_channel(plan.backwards, first_channel + c, member, second, coefficients, none);
  }
}

template <class T, template <class> class First, template <class> class Second, class Start,
          class Step>
void launch_whole_groups(const GroupPlan<T>& plan, const Start& start, const First<T>& first,
                         int sets, const Step& step, const Second<T>& second, Context& context) {
  const Grid grid = {plan.groups, plan.threads(),
                     sets * plan.warp_sums() * sizeof(SumPair<Compute<T>>) +
                         plan.size * sizeof(typename First<T>::Coefficients)};
  launch(whole_groups_kernel<T, First, Second, Start, Step>, grid, context, plan, start, first,
         sets, step, second);
}

}  // namespace lrn_bn::cuda
