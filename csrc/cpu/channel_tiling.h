// How a tensor is cut into tiles for work on each channel, and how threads share them.
//
// Channels are cut into bands, and each channel's values into slabs. The cuts depend on the shape
// alone and slabs are added in order, so the bits do not depend on the number of threads.
#pragma once

#include "cpu/runtime.h"

namespace lrn_bn::cpu {

constexpr int64_t kMaxColumns = 2048;
constexpr int64_t kMaxPlanesInBand = 64;
constexpr int64_t kCostOfAChannel = 64;  // of its arithmetic in float64, in elements of a pass

struct Tile {
  Range outer;
  Range channels;
  Range inner;
  int64_t slab;
};

class Tiling {
 public:
  Tiling(const Extent& extent, int64_t element_bytes, const Context& context);

  const Extent& extent() const { return extent_; }
  // How many elements ahead to fetch in software; 0 for not at all.
  int64_t prefetch_distance() const { return prefetch_distance_; }
  // Whether vectors run across channels instead of along planes.
  bool by_columns() const { return by_columns_; }
  // By columns: how many narrow rows are walked as one, to fill the vectors.
  int64_t fold() const { return fold_; }
  // The elements of a plane, or of a row of columns.
  int64_t run() const { return extent_.inner * (by_columns_ ? fold_ * extent_.channels : 1); }
  int64_t bands() const { return bands_; }
  int64_t slabs() const { return outer_cuts_ * inner_cuts_; }
  Range channels(Range bands) const;
  Tile tile(int64_t band, int64_t slab) const;

 private:
  void cut_columns();
  void cut_planes(int64_t element_bytes);

  Extent extent_;
  int64_t prefetch_distance_;
  bool by_columns_;
  int64_t channel_unit_ = 1;  // bands are cut at multiples of this
  int64_t fold_ = 1;
  int64_t bands_ = 1;
  int64_t outer_cuts_ = 1;
  int64_t inner_cuts_ = 1;
};

// Some whole bands, and the threads that may work on them: all, or only the calling one.
class Share {
 public:
  Share(const Tiling& tiling, Range bands, const Context* threads)
      : tiling_(tiling), bands_(bands), threads_(threads) {}

  // Calls body(channels) on ranges that cover the share.
  template <class Body>
  void for_channels(int64_t cost_in_elements, Body body) const {
    const Range all = tiling_.channels(bands_);
    split(all.size(), cost_in_elements,
          [&](int64_t begin, int64_t end) { body(Range{all.begin + begin, all.begin + end}); });
  }

  template <class Body>
  void for_tiles(Body body) const {
    split_tiles([&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end; ++index) body(tile(index));
    });
  }

  // For a second pass: each thread starts with what its first pass left in its cache.
  template <class Body>
  void for_tiles_backwards(Body body) const {
    split_tiles([&](int64_t begin, int64_t end) {
      for (int64_t index = end - 1; index >= begin; --index) body(tile(index));
    });
  }

 private:
  Tile tile(int64_t index) const {
    return tiling_.tile(bands_.begin + index % bands_.size(), index / bands_.size());
  }

  template <class Body>
  void split_tiles(Body body) const {
    if (tiling_.extent().size() == 0) return;
    split(bands_.size() * tiling_.slabs(),
          tiling_.extent().size() / (tiling_.bands() * tiling_.slabs()), body);
  }

  template <class Body>
  void split(int64_t count, int64_t task_elements, Body body) const {
    if (threads_ == nullptr) return body(int64_t{0}, count);
    parallel_for(*threads_, count, task_elements, body);
  }

  const Tiling& tiling_;
  Range bands_;
  const Context* threads_;
};

// Runs steps(share) over the tensor. Where the bands spread evenly over the threads, a thread
// takes one band through all the steps while it is in cache; otherwise the threads share each
// step.
template <class Steps>
void for_each_share(const Context& context, const Tiling& tiling, int passes, Steps steps) {
  const int64_t bands = tiling.bands();
  const bool spreads_evenly = 8 * round_up(bands, context.threads()) <= 9 * bands;
  const bool gains = passes > 1 || tiling.slabs() == 1;  // from cache, or by meeting only once
  if (!gains || !spreads_evenly) return steps(Share(tiling, {0, bands}, &context));
  parallel_for(context, bands, tiling.extent().size() / bands, [&](int64_t begin, int64_t end) {
    for (int64_t band = begin; band < end; ++band) {
      steps(Share(tiling, {band, band + 1}, nullptr));
    }
  });
}

}  // namespace lrn_bn::cpu
