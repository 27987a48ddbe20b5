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

struct Schedule {
  int64_t tiles;
  int64_t splits;  // blocks a tile
  int steps;       // of each block
  bool backwards;

  LRN_BN_HOST_DEVICE int64_t blocks() const { return tiles * splits; }
  LRN_BN_HOST_DEVICE int64_t step_stride() const { return backwards ? -splits : splits; }

  LRN_BN_DEVICE unsigned block_in_grid() const {
    return backwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  }
  // These take a block's number within its sample.
  LRN_BN_DEVICE int64_t tile(unsigned block) const { return block % static_cast<unsigned>(tiles); }
  LRN_BN_DEVICE int64_t split(unsigned block) const { return block / static_cast<unsigned>(tiles); }
  LRN_BN_DEVICE int64_t first_step(unsigned block) const {
    return split(block) + (backwards ? (steps - 1) * splits : 0);
  }
};

// Aims at one full wave of blocks, and at up to `waves` where each block keeps enough to do.
inline Schedule make_schedule(int64_t tiles, int64_t steps_per_tile, int waves, Sweep kind,
                              int64_t wave) {
  constexpr int64_t kFewestSteps = 4;       // one batch of loads
  constexpr int64_t kWorthwhileSteps = 32;  // hides a block's start and end
  constexpr int64_t kMostSteps = 256;       // bounds the rounding error of a float sum
  int64_t splits = larger(smaller(wave / tiles, steps_per_tile / kFewestSteps),
                          smaller(waves * wave / tiles, steps_per_tile / kWorthwhileSteps));
  splits = larger<int64_t>(splits, 1);
  // Only a sum needs short walks, but the count of steps must fit an int.
  splits *= ceil_div(steps_per_tile, splits * (kind == Sweep::kSumming ? kMostSteps : 1 << 24));
  return {tiles, splits, static_cast<int>(ceil_div(steps_per_tile, splits)),
          kind == Sweep::kBackwards};
}

}  // namespace lrn_bn::cuda
