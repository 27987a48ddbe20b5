// The working values of each channel.
#pragma once

#include <array>

#include "cpu/channel_tiling.h"

namespace lrn_bn::cpu {

// The rows of a table of coefficients. A phase reads the first few.
enum Coefficient { kMean, kGain, kOffset, kMeanDz, kSlope, kAllCoefficients };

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

constexpr int kMostSums = 2;
using SumRows = std::array<double*, kMostSums>;

// The two sums of every channel in every slab.
class SlabSums {
 public:
  explicit SlabSums(const Tiling& tiling)
      : slabs_(tiling.extent().size() == 0 ? 0 : tiling.slabs()),
        table_(2 * tiling.slabs(), tiling.extent().channels) {}

  SumRows cleared(int64_t slab, Range channels) const {
    const SumRows rows{table_[2 * slab], table_[2 * slab + 1]};
    for (double* row : rows) std::fill(row + channels.begin, row + channels.end, 0.0);
    return rows;
  }

  // Adds up the slabs, in order.
  SumRows total(Range channels) const {
    if (slabs_ == 0) return cleared(0, channels);
    for (int64_t row = 2; row < 2 * slabs_; ++row) {
      double *total = table_[row % 2], *term = table_[row];
      for (int64_t c = channels.begin; c < channels.end; ++c) total[c] += term[c];
    }
    return {table_[0], table_[1]};
  }

 private:
  int64_t slabs_;
  ChannelTable<double> table_;
};

}  // namespace lrn_bn::cpu
