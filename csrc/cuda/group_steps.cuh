// The small launch between two passes of group norm or GRN, which merges channels into groups.
#pragma once

#include "cuda/table_phases.cuh"
#include "cuda/walk.cuh"

namespace lrn_bn::cuda {

struct Warp {
  static constexpr int64_t kSize = kWarp;

  LRN_BN_DEVICE int64_t first() const { return threadIdx.x % kWarp; }

  LRN_BN_DEVICE double sum(double value) const {
#pragma unroll
    for (int flipped = kWarp / 2; flipped > 0; flipped /= 2) {
      value += __shfl_xor_sync(kWholeWarp, value, flipped);
    }
    return value;
  }
};

template <class T>
Tabled<T> tabled_for(const Groups& groups, Context& context) {
  if (!groups.are_contiguous()) return {groups.samples, groups.sample, context};
  return {1, {1, groups.all_channels(), groups.sample.inner}, context};
}

// A block takes a few groups of one sample. It adds up each of `sets` of their channels' partial
// sums for step.channel(), and then gives each group to a team for step.group().
template <class F, class Step>
__global__ void __launch_bounds__(kBlock, kSweepBlocksPerMultiprocessor)
    groups_kernel(Partials<F> partials, int sets, int64_t samples, int64_t group_size,
                  int per_block, Step step) {
  const unsigned blocks = gridDim.x / static_cast<unsigned>(samples);
  const int64_t sample = blockIdx.x / blocks, groups = partials.extent.channels / group_size;
  const int64_t first = int64_t{blockIdx.x % blocks} * per_block,
                end = smaller(first + per_block, groups);
  for (int set = 0; set < sets; ++set) {
    for (int64_t from = first * group_size; from < end * group_size; from += kBlock) {
      const int count = smaller<int64_t>(end * group_size - from, kBlock);
      const Sums sums =
          add_in_block(partials.later(set * samples + sample),
                       {from, count, partials.extent.channels}, shared_memory<SumPair<F>>());
      if (static_cast<int>(threadIdx.x) < count)
        step.channel(set, sample, from + threadIdx.x, sums);
      __syncthreads();
    }
  }
  constexpr int kTeam = Step::Team::kSize;
  for (int64_t group = first + threadIdx.x / kTeam; group < end; group += kBlock / kTeam) {
    step.group(sample * groups + group);
  }
}

template <class T, class Step>
void for_groups(const Tabled<T>& tabled, const Partials<Compute<T>>& partials, int sets,
                int64_t group_size, const Step& step, Context& context) {
  const int64_t groups = tabled.sample.channels / group_size;
  const int per_block = smaller<int64_t>(ceil_div(tabled.samples * groups, wave_of_blocks()),
                                         kBlock / Step::Team::kSize);
  const int64_t blocks = ceil_div(groups, per_block);
  launch(groups_kernel<Compute<T>, Step>,
         {tabled.samples * blocks, kBlock, kTeamSumBytes<Compute<T>>}, context, partials, sets,
         tabled.samples, group_size, per_block, step);
}

template <class Norm, class Visit>
void with_element_of(const Norm& norm, Visit visit) {
  with_float_types(norm.dtype, norm.widens, [&](auto of_x, auto element) {
    using X = decltype(of_x);
    visit(std::conditional_t<std::is_same_v<X, decltype(element)>, X, Widened<X>>{});
  });
}

}  // namespace lrn_bn::cuda
