// The one kernel behind every full-size pass of a norm: a walk, and a Pass that has
//   inputs                 the tensors to read
//   Coefficients           what it needs to know of a channel, from coefficients(channel, sums,
//                          writes), which is given the sums of the pass before
//   kHasSamples            whether the extent may be that of each of several samples. It is then
//                          asked for coefficients(sample, channel) instead.
//   kInFlight              packs of each input that a thread loads at a time
//   kSumming               whether and how it takes sums
//   visit(spot, packs, coefficients, sums)
#pragma once

#include "cuda/column_walk.cuh"
#include "cuda/plane_walk.cuh"

namespace lrn_bn::cuda {

// The coefficients of each lane of a thread's pack. A plane walk has one set for all.
template <class Coefficients, int kCount>
struct LaneCoefficients {
  Coefficients values[kCount];

  LRN_BN_DEVICE const Coefficients& operator[](int lane) const { return values[lane % kCount]; }
};

enum class Summing {
  kNone,
  kPlain,
  kCompensated,  // for sums that will be subtracted from each other
  kWithSlopes,   // plain, and a third sum in the first of a second pair for each lane
};

template <class T>
using LaneSums = SumPair<Compute<T>>[kPackSize<T>];

template <class T, template <class> class Walk, template <class> class Pass>
__global__ void __launch_bounds__(kBlock, kSweepBlocksPerMultiprocessor)
    sweep_kernel(typename Walk<T>::Plan plan, Pass<T> pass, Partials<Compute<T>> earlier,
                 SumPair<Compute<T>>* partials) {
  using F = Compute<T>;
  using Coefficients = typename Pass<T>::Coefficients;
  constexpr int kInFlight = Pass<T>::kInFlight;
  constexpr int kTensors = sizeof(pass.inputs.data) / sizeof(T*);
  constexpr bool kHasSamples = Pass<T>::kHasSamples;
  const unsigned block = plan.schedule.block_in_grid();
  const unsigned blocks = kHasSamples ? static_cast<unsigned>(plan.schedule.blocks()) : 0;
  const int64_t sample = kHasSamples ? block / blocks : 0, first = sample * plan.size;
  const auto in_tensor = [&](const Spot& spot) { return Spot{first + spot.offset, spot.lanes}; };
  Walk<T> walk(plan, block - static_cast<unsigned>(sample) * blocks);
  LaneCoefficients<Coefficients, Walk<T>::kChannelsPerThread> coefficients;
  auto* sum_space = shared_memory<SumPair<F>>(Walk<T>::template kCoefficientBytes<Coefficients>);
  if constexpr (Pass<T>::kSumming != Summing::kNone || kHasSamples) earlier.data = nullptr;
  const auto compute = [&](int64_t channel, const Sums& sums, bool writes) {
    if constexpr (kHasSamples) {
      return pass.coefficients(sample, channel);
    } else {
      return pass.coefficients(channel, sums, writes);
    }
  };
  walk.share(earlier, compute, sum_space, coefficients.values);
  LaneSums<T> sums = {}, slope_sums = {};
  const auto visit = [&](const Spot& spot, const Pack<T>(&packs)[kTensors]) {
    if constexpr (Pass<T>::kSumming == Summing::kWithSlopes) {
      pass.visit(spot, packs, coefficients, sums, slope_sums);
    } else {
      pass.visit(spot, packs, coefficients, sums);
    }
  };
  Accumulator<F> totals[kPackSize<T>];
  const auto carry_over = [&] {
#pragma unroll
    for (int lane = 0; lane < kPackSize<T>; ++lane) {
      totals[lane].add(sums[lane]);
      sums[lane] = {0, 0};
    }
  };
#pragma unroll 1
  for (int step = 0; step < plan.schedule.steps; step += kInFlight) {
    if constexpr (Pass<T>::kSumming == Summing::kCompensated) carry_over();
    const auto start = walk.position;
    Spot spots[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) spots[i] = in_tensor(walk.next_assuming_whole());
    const bool whole = pass.inputs.can_load_whole(spots);
    Pack<T> packs[kInFlight][kTensors] = {};
    if (whole) pass.inputs.load_whole(spots, packs);
    // The vote also parts the loads from their uses. In one run of code, ptxas moves each load
    // down to its use, and only one or two are in flight.
    if (__all_sync(kWholeWarp, whole)) {
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (spots[i].lanes == 0) continue;
        const Spot spot = {spots[i].offset, Walk<T>::kMasksLanes ? spots[i].lanes : kAllLanes<T>};
        visit(spot, packs[i]);
      }
      continue;
    }
    // A misaligned view, or the tensor's end. Single elements take more registers than packs.
    constexpr int kFewer = kTensors < 3 ? kInFlight / 2 : 1;
    walk.position = start;
#pragma unroll 1
    for (int done = 0; done < kInFlight; done += kFewer) {
      Spot fewer[kFewer];
#pragma unroll
      for (int i = 0; i < kFewer; ++i) fewer[i] = in_tensor(walk.next());
      Pack<T> fewer_packs[kFewer][kTensors];
      pass.inputs.load_by_lane(fewer, fewer_packs);
#pragma unroll
      for (int i = 0; i < kFewer; ++i) visit(fewer[i], fewer_packs[i]);
    }
  }
  if constexpr (Pass<T>::kSumming == Summing::kCompensated) {
    carry_over();
#pragma unroll
    for (int lane = 0; lane < kPackSize<T>; ++lane) sums[lane] = totals[lane].total();
  }
  if constexpr (Pass<T>::kSumming != Summing::kNone) {
    if (partials != nullptr) {
      walk.write_partials(sums, sum_space, partials + sample * plan.partials().size());
    }
  }
  if constexpr (Pass<T>::kSumming == Summing::kWithSlopes) {
    if (partials == nullptr || !pass.sums_slopes) return;
    __syncthreads();
    const int64_t place = gridDim.x / blocks + sample;
    walk.write_partials(slope_sums, sum_space, partials + place * plan.partials().size());
  }
}

template <template <class> class Walk, class T, template <class> class Pass, class F>
Partials<F> launch_sweep(const Extent& extent, const Pass<T>& pass, Sweep kind,
                         const Partials<F>& earlier, Context& context, int64_t samples) {
  const auto plan = Walk<T>::plan(extent, kind, larger<int64_t>(wave_of_blocks() / samples, 1));
  Partials<F> partials = no_partials<F>(extent.channels);
  size_t shared = Walk<T>::template kCoefficientBytes<typename Pass<T>::Coefficients>;
  if (kind == Sweep::kSumming) {
    int64_t sets = samples;
    if constexpr (Pass<T>::kSumming == Summing::kWithSlopes) sets *= 1 + pass.sums_slopes;
    partials = {scratch<SumPair<F>>(context, sets * plan.partials().size()), plan.partials()};
  }
  shared += kind == Sweep::kSumming ? Walk<T>::kSumBytes : kTeamSumBytes<F>;
  launch(sweep_kernel<T, Walk, Pass>, {samples * plan.schedule.blocks(), plan.threads(), shared},
         context, plan, pass, earlier, partials.data);
  return partials;
}

// Launches nothing for an empty tensor. It returns the first sample's partial sums, which the
// others' follow, and then those for the slopes.
template <class T, template <class> class Pass, class F>
Partials<F> sweep(const Extent& extent, const Pass<T>& pass, Sweep kind, const Partials<F>& earlier,
                  Context& context, int64_t samples = 1) {
  if (extent.size() == 0) return no_partials<F>(extent.channels);
  // Small planes would waste a plane walk's lanes and split its sectors between blocks, but a
  // column walk needs enough rows to outweigh the partial sums that it writes for each column.
  const bool large_planes = extent.inner >= 256 || (extent.inner >= 32 && extent.outer < 64);
  return large_planes ? launch_sweep<PlaneWalk>(extent, pass, kind, earlier, context, samples)
                      : launch_sweep<ColumnWalk>(extent, pass, kind, earlier, context, samples);
}

}  // namespace lrn_bn::cuda
