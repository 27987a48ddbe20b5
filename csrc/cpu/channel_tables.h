// The working values of each channel.
#pragma once

#include <array>

#include "cpu/channel_tiling.h"

namespace lrn_bn::cpu {

// The rows of a table of coefficients. A phase reads a few neighbours. kLeak is a leaky ReLU's
// slope.
enum Coefficient {
  kLeak,
  kMean,
  kGain,
  kOffset,
  kFactor,
  kMeanDz,
  kSlope,
  kWeight,
  kAllCoefficients
};

// A few rows of one value a channel.
template <class F>
class ChannelTable {
 public:
  ChannelTable(int64_t rows, int64_t channels)
      : pitch_(round_up(channels, 64 / sizeof(F))), values_(rows * pitch_) {}

  F* operator[](int64_t row) const { return values_.data() + row * pitch_; }
  int64_t pitch() const { return pitch_; }

 private:
  int64_t pitch_;
  Buffer<F> values_;
};

constexpr int kMostSums = 3;
using SumRows = std::array<double*, kMostSums>;

// So many sums of every channel in every slab.
class SlabSums {
 public:
  SlabSums(const Tiling& tiling, int sums)
      : sums_(sums),
        slabs_(tiling.extent().size() == 0 ? 0 : tiling.slabs()),
        table_(sums * tiling.slabs(), tiling.extent().channels) {}

  SumRows cleared(int64_t slab, Range channels) const {
    const SumRows rows = rows_of(slab);
    for (int s = 0; s < sums_; ++s)
      std::fill(rows[s] + channels.begin, rows[s] + channels.end, 0.0);
    return rows;
  }

  // Adds up the slabs, in order.
  SumRows total(Range channels) const {
    if (slabs_ == 0) return cleared(0, channels);
    for (int64_t slab = 1; slab < slabs_; ++slab) {
      for (int s = 0; s < sums_; ++s) {
        double *total = table_[s], *term = table_[slab * sums_ + s];
        for (int64_t c = channels.begin; c < channels.end; ++c) total[c] += term[c];
      }
    }
    return rows_of(0);
  }

 private:
  SumRows rows_of(int64_t slab) const {
    SumRows rows{};
    for (int s = 0; s < sums_; ++s) rows[s] = table_[slab * sums_ + s];
    return rows;
  }

  int sums_;
  int64_t slabs_;
  ChannelTable<double> table_;
};

}  // namespace lrn_bn::cpu
