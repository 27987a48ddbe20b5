// What the two ways of walking a tensor for a norm have in common.
//
// A walk cuts the tensor into tiles, and each tile into steps of one pack a thread. Several blocks
// share a tile by taking its steps in turn, so the grid as a whole moves through memory in order.
// Each lane of a thread's pack stays in one channel for the whole walk, which keeps coefficients
// and sums in registers. A backwards walk makes the same visits last to first, so that a second
// pass starts on what the first one left in L2.
#pragma once

#include "cuda/pack.cuh"
#include "cuda/reduce.cuh"

namespace lrn_bn::cuda {

// The kernels are compiled for two blocks a multiprocessor, with deep loads.
constexpr int kSweepBlocksPerMultiprocessor = 2;

inline int64_t wave_of_blocks() { return kSweepBlocksPerMultiprocessor * multiprocessors(); }

enum class Sweep {
  kSumming,   // a first pass that returns partial sums
  kForwards,  // a pass on its own
  kBackwards  // a second pass
};

// What things cost, in steps of a block.
constexpr int64_t kStepsToStartAndEnd = 5;
constexpr int64_t kStepsToLaunch = 6;
constexpr int64_t kMostSummedSteps = 256;  // bounds the rounding error of a float sum

struct Schedule {
  Divisor tiles;
  Divisor blocks;  // of a sample
  int splits;      // blocks a tile
  int steps;       // of each block
  bool backwards;

  LRN_BN_HOST_DEVICE int64_t step_stride() const { return backwards ? -splits : splits; }
  // That of split 0.
  int64_t first_step() const { return backwards ? int64_t{steps - 1} * splits : 0; }

  LRN_BN_DEVICE unsigned block_in_grid() const {
    return backwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  }
  // These take a block's number within its sample.
  LRN_BN_DEVICE unsigned tile(unsigned block) const { return tiles.remainder(block); }
  LRN_BN_DEVICE unsigned split(unsigned block) const { return tiles.quotient(block); }
};

struct Splitting {
  int64_t splits;
  int64_t time;  // in steps
};

// How many blocks should share each tile, so that the last wave ends soonest. A block that has a
// tile to itself saves `launches`.
inline Splitting best_splitting(int64_t tiles, int64_t steps_per_tile, int64_t wave, int most_waves,
                                int launches) {
  constexpr int64_t kFewestSteps = 4;  // one batch of loads
  const auto by = [&](int64_t splits) {
    const int64_t each = ceil_div(steps_per_tile, splits) + kStepsToStartAndEnd;
    const int64_t launching = splits > 1 ? launches * kStepsToLaunch : 0;
    return Splitting{splits, ceil_div(tiles * splits, wave) * each + launching};
  };
  const int64_t most = steps_per_tile / kFewestSteps;
  Splitting best = by(1);
  for (int waves = 1; waves <= most_waves; ++waves) {
    const Splitting other = by(larger<int64_t>(smaller(waves * wave / tiles, most), 1));
    if (other.time < best.time) best = other;
  }
  return best;
}

inline Schedule make_schedule(int64_t tiles, int64_t steps_per_tile, int64_t splits, Sweep kind) {
  // Only a sum needs short walks, but the count of steps must fit an int.
  splits *=
      ceil_div(steps_per_tile, splits * (kind == Sweep::kSumming ? kMostSummedSteps : 1 << 24));
  return {Divisor(tiles), Divisor(tiles * splits), static_cast<int>(splits),
          static_cast<int>(ceil_div(steps_per_tile, splits)), kind == Sweep::kBackwards};
}

// What a walk is planned for.
struct Demand {
  Extent extent;
  Sweep kind;
  int64_t wave;
  bool may_share_a_launch;  // with the other pass, if its blocks hold whole channels
};

}  // namespace lrn_bn::cuda
