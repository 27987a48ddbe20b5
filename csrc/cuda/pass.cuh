// The one loop behind every full-size pass of a norm. It takes a walk, and a Pass that has
//   inputs                 the tensors to read
//   Coefficients           what it needs to know of a channel
//   source(sample)         the `Finish` that gives those, from the sums of the pass before
//   kHasSamples            whether the extent may be that of each of several samples
//   kReadsSums             whether there is such a pass
//   kInFlight              packs of each input that a thread loads at a time
//   kSumming               whether and how it takes sums
//   visit(spot, packs, coefficients, sums)
#pragma once

#include "cuda/walk.cuh"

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
struct ThreadSums {
  SumPair<Compute<T>> of_lane[kPackSize<T>] = {};
  SumPair<Compute<T>> of_slopes[kPackSize<T>] = {};
};

// A kernel with two passes is kept to about the code of one, for the instruction cache: it takes
// only tensors of whole packs, and has fewer copies of the activations.
enum class Code { kFull, kShort };

// The packs that a thread has in flight. `first` is the element at which its sample begins.
template <Code kCode, class T, template <class> class Walk, template <class> class Pass>
struct Batch {
  static constexpr bool kIsShort = kCode == Code::kShort;
  static constexpr bool kCompensates = Pass<T>::kSumming == Summing::kCompensated;
  static constexpr int kSize = kIsShort && !kCompensates ? 2 : Pass<T>::kInFlight;
  static constexpr int kTensors = sizeof(Pass<T>::inputs.data) / sizeof(T*);

  decltype(Walk<T>::position) start;
  Spot spots[kSize];
  bool whole;  // if not, nothing was loaded
  Pack<T> packs[kSize][kTensors];

  LRN_BN_DEVICE void load(Walk<T>& walk, int64_t first, const Pass<T>& pass) {
    *this = {walk.position};
#pragma unroll
    for (int i = 0; i < kSize; ++i) spots[i] = walk.next_assuming_whole().after(first);
    whole = kIsShort || pass.inputs.can_load_whole(spots);
    if (whole) pass.inputs.load_whole(spots, packs);
  }
};

// The caller has started to load the first batch.
template <Code kCode, class T, template <class> class Walk, template <class> class Pass,
          class Coefficients>
LRN_BN_DEVICE void run_pass(Walk<T>& walk, int steps, int64_t first, const Pass<T>& pass,
                            const Coefficients& coefficients, ThreadSums<T>& sums,
                            Batch<kCode, T, Walk, Pass>& batch) {
  using Loaded = Batch<kCode, T, Walk, Pass>;
  constexpr bool kIsShort = Loaded::kIsShort, kCompensates = Loaded::kCompensates;
  constexpr int kInFlight = Loaded::kSize, kTensors = Loaded::kTensors;
  const auto& [start, spots, whole, packs] = batch;
  Accumulator<Compute<T>> totals[kPackSize<T>];
#pragma unroll 1
  for (int left = steps - kInFlight;; left -= kInFlight) {
    // The vote also parts the loads from their uses. In one run of code, ptxas moves each load
    // down to its use, and only one or two are in flight.
    if (__all_sync(kWholeWarp, kIsShort ? pass.inputs.last_whole_pack >= 0 : whole)) {
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (spots[i].lanes == 0) continue;
        const Spot spot = {spots[i].offset, Walk<T>::kMasksLanes ? spots[i].lanes : kAllLanes<T>};
        pass.visit(spot, packs[i], coefficients, sums);
      }
    } else if constexpr (!kIsShort) {
      // A misaligned view, or the tensor's end. Single elements take more registers than packs.
      constexpr int kFewer = kTensors < 3 ? kInFlight / 2 : 1;
      walk.position = start;
#pragma unroll 1
      for (int done = 0; done < kInFlight; done += kFewer) {
        Spot fewer[kFewer];
#pragma unroll
        for (int i = 0; i < kFewer; ++i) fewer[i] = walk.next().after(first);
        Pack<T> fewer_packs[kFewer][kTensors];
        pass.inputs.load_by_lane(fewer, fewer_packs);
#pragma unroll
        for (int i = 0; i < kFewer; ++i) pass.visit(fewer[i], fewer_packs[i], coefficients, sums);
      }
    }
    if (kCompensates && steps > kInFlight) {
#pragma unroll
      for (int lane = 0; lane < kPackSize<T>; ++lane) {
        totals[lane].add(sums.of_lane[lane]);
        sums.of_lane[lane] = {0, 0};
      }
    }
    if (left <= 0) break;
    batch.load(walk, first, pass);
  }
  if (kCompensates && steps > kInFlight) {
#pragma unroll
    for (int lane = 0; lane < kPackSize<T>; ++lane) sums.of_lane[lane] = totals[lane].total();
  }
}

}  // namespace lrn_bn::cuda
