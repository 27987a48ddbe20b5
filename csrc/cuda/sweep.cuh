// The kernels that run a pass over a tensor, or both of batch norm's in one launch.
#pragma once

#include "cuda/column_walk.cuh"
#include "cuda/pass.cuh"
#include "cuda/plane_teams.cuh"

namespace lrn_bn::cuda {

template <class T, template <class> class Walk, template <class> class Pass>
struct Sweeper {
  using F = Compute<T>;
  using Coefficients = typename Pass<T>::Coefficients;
  static constexpr bool kSums = Pass<T>::kSumming != Summing::kNone;
  static constexpr size_t kCoefficientBytes = Walk<T>::template kCoefficientBytes<Coefficients>;
  static constexpr size_t kSharedBytes =
      kCoefficientBytes + (kSums ? Walk<T>::kSumBytes : kTeamSumBytes<F>);

  typename Walk<T>::Plan plan;
  Pass<T> pass;
  Partials<F> earlier;
  SumPair<F>* partials;  // null: no sums are wanted
  int64_t partials_in_sample;
  int64_t samples;

  Grid grid() const {
    return {samples * plan.schedule.blocks.value(), plan.threads(), kSharedBytes};
  }

  template <Code kCode>
  LRN_BN_DEVICE void run(unsigned block) const {
    int64_t sample = 0;
    if constexpr (Pass<T>::kHasSamples) {
      sample = plan.schedule.blocks.quotient(block);
      block = plan.schedule.blocks.remainder(block);
    }
    Walk<T> walk(plan, block);
    LaneCoefficients<Coefficients, Walk<T>::kChannelsPerThread> coefficients;
    auto* const sum_space = shared_memory<SumPair<F>>(kCoefficientBytes);
    const int64_t first = sample * plan.size;
    Batch<kCode, T, Walk, Pass> batch;
    const auto start = [&] { batch.load(walk, first, pass); };
    if constexpr (Pass<T>::kReadsSums) {
      // Adding up the sums leaves no registers for the batch.
      walk.share(earlier, pass.source(sample), sum_space, [] {}, coefficients.values);
      start();
    } else {
      walk.share(NoPartials{}, pass.source(sample), sum_space, start, coefficients.values);
    }
    ThreadSums<T> sums;
    run_pass(walk, plan.schedule.steps, first, pass, coefficients, sums, batch);
    if constexpr (kSums) {
      if (partials == nullptr) return;
      walk.write_partials(sums.of_lane, sum_space, partials + sample * partials_in_sample);
    }
    if constexpr (Pass<T>::kSumming == Summing::kWithSlopes) {
      if (!pass.sums_slopes) return;
      __syncthreads();
      walk.write_partials(sums.of_slopes, sum_space,
                          partials + (samples + sample) * partials_in_sample);
    }
  }
};

template <class T, template <class> class Walk, template <class> class Pass>
__global__ void __launch_bounds__(kBlock, kSweepBlocksPerMultiprocessor)
    sweep_kernel(Sweeper<T, Walk, Pass> sweeper) {
  sweeper.template run<Code::kFull>(sweeper.plan.schedule.block_in_grid());
}

// For blocks that hold whole channels. The second pass finds its input in cache. From sm_100 on,
// float64 needs more registers than two blocks leave it.
template <class T, template <class> class Walk, template <class> class First,
          template <class> class Second>
__global__ void __launch_bounds__(kBlock, sizeof(T) == 8 ? 1 : kSweepBlocksPerMultiprocessor)
    both_sweeps_kernel(Sweeper<T, Walk, First> first, Sweeper<T, Walk, Second> second) {
  first.template run<Code::kShort>(blockIdx.x);
  __syncthreads();
  second.template run<Code::kShort>(blockIdx.x);
}

// Its partial sums are the first sample's, which the others' follow, and then those for the slopes.
template <template <class> class Walk, class T, template <class> class Pass, class F>
Sweeper<T, Walk, Pass> make_sweeper(const Demand& demand, const Pass<T>& pass,
                                    const Partials<F>& earlier, int64_t samples, Context& context) {
  const auto plan = Walk<T>::plan(demand);
  int64_t sets = samples;
  if constexpr (Pass<T>::kSumming == Summing::kWithSlopes) sets *= 1 + pass.sums_slopes;
  const int64_t size = plan.partials().size();
  auto* const partials =
      demand.kind == Sweep::kSumming ? scratch<SumPair<F>>(context, sets * size) : nullptr;
  return {plan, pass, earlier, partials, size, samples};
}

template <class T, template <class> class Walk, template <class> class Pass>
Partials<Compute<T>> partials_of(const Sweeper<T, Walk, Pass>& sweeper) {
  if (sweeper.partials == nullptr) return no_partials<Compute<T>>(sweeper.plan.extent.channels);
  return {sweeper.partials, sweeper.plan.partials()};
}

template <class T, template <class> class Walk, template <class> class Pass>
Partials<Compute<T>> launch_sweep(const Sweeper<T, Walk, Pass>& sweeper, Context& context) {
  launch(sweep_kernel<T, Walk, Pass>, sweeper.grid(), context, sweeper);
  return partials_of(sweeper);
}

// Small planes would waste a plane walk's lanes and split its sectors between blocks, but a column
// walk needs enough rows to outweigh the partial sums that it writes for each column.
inline bool has_large_planes(const Extent& extent) {
  return extent.inner >= 256 || (extent.inner >= 32 && extent.outer < 64);
}

// Launches nothing for an empty tensor. Batch norm's sums are cut up as in `sweep_twice`, which
// gives them the same bits.
template <class T, template <class> class Pass, class F>
Partials<F> sweep(const Extent& extent, const Pass<T>& pass, Sweep kind, const Partials<F>& earlier,
                  Context& context, int64_t samples = 1) {
  if (extent.size() == 0) return no_partials<F>(extent.channels);
  if constexpr (Pass<T>::kHasSamples) {
    if (samples == 1 && has_small_lone_planes(extent) && pass.inputs.are_whole_packs()) {
      return sweep_small_planes(extent, pass, kind, context);
    }
  }
  const Demand demand = {extent, kind, larger<int64_t>(wave_of_blocks() / samples, 1),
                         Pass<T>::kSumming == Summing::kCompensated && !Pass<T>::kHasSamples};
  if (has_large_planes(extent)) {
    return launch_sweep(make_sweeper<PlaneWalk>(demand, pass, earlier, samples, context), context);
  }
  return launch_sweep(make_sweeper<ColumnWalk>(demand, pass, earlier, samples, context), context);
}

template <template <class> class Walk, class T, template <class> class First,
          template <class> class Second>
void sweep_twice_by(const Extent& extent, const First<T>& first_pass, const Second<T>& second_pass,
                    const Second<T>& in_same_launch, Context& context) {
  Demand demand = {extent, Sweep::kSumming, wave_of_blocks(), true};
  const auto none = no_partials<Compute<T>>(extent.channels);
  const auto first = make_sweeper<Walk>(demand, first_pass, none, 1, context);
  demand.kind = Sweep::kBackwards;
  auto second = make_sweeper<Walk>(demand, second_pass, partials_of(first), 1, context);
  const bool are_whole =
      first_pass.inputs.are_whole_packs() && in_same_launch.inputs.are_whole_packs();
  if (are_whole && first.plan.holds_whole_channels()) {
    second.pass = in_same_launch;
    Grid grid = first.grid();
    grid.shared_bytes = larger(grid.shared_bytes, second.grid().shared_bytes);
    return launch(both_sweeps_kernel<T, Walk, First, Second>, grid, context, first, second);
  }
  launch_sweep(first, context);
  launch_sweep(second, context);
}

// A pass that takes sums, and one that needs them. The tensor is not empty. `in_same_launch` stands
// for the second where one launch runs both. It must read no tensor that the first writes: a block
// also loads packs that are not its own.
template <class First, class Second>
void sweep_twice(const Extent& extent, const First& first, const Second& second,
                 const Second& in_same_launch, Context& context) {
  if (has_large_planes(extent)) {
    return sweep_twice_by<PlaneWalk>(extent, first, second, in_same_launch, context);
  }
  sweep_twice_by<ColumnWalk>(extent, first, second, in_same_launch, context);
}

}  // namespace lrn_bn::cuda
