#include "cpu/channel_walk.h"

namespace lrn_bn::cpu {
namespace {

// A lane adds at most this many terms in the compute type before they go into a double.
constexpr int64_t kTermsInBlock = 64;

// For a walk that covers `run` elements, then goes on `pitch` after where that run began.
Lookahead lookahead(int64_t distance, int64_t run, int64_t pitch) {
  distance = std::min(distance, run);
  return {run - distance, distance, pitch - run + distance};
}

// Deals `rows` rows out to streams of equal length, and calls sweep(row, rows of each, streams,
// rows apart) on at most `most_rows` at a time. What is left over goes as neighbours.
template <class Sweep>
void for_streams(int64_t rows, int64_t streams, int64_t most_rows, Sweep sweep) {
  const int64_t each = rows / streams, step = std::max<int64_t>(most_rows / streams, 1);
  for (int64_t row = 0; row < each; row += step) {
    sweep(row, std::min(step, each - row), streams, each);
  }
  if (rows % streams != 0) sweep(each * streams, 1, rows % streams, 1);
}

template <class F>
void walk_planes(const Tiling& tiling, const Tile& tile, const ChannelTable<F>& table,
                 const ErasedPass<F>& pass, const SumRows* totals) {
  alignas(64) F pending[2][kMaxPlanesInBand * kLanes<F>];
  const Extent& extent = tiling.extent();
  const int64_t length = tile.inner.size(), planes = tile.channels.size();
  Block<F> block{};
  block.pitch = extent.channels * extent.inner;
  block.lookahead = lookahead(tiling.prefetch_distance(), planes * length, block.pitch);

  // Takes part of each of some planes.
  const auto sweep = [&](int64_t row, Range channels, Range part) {
    block.first = (tile.outer.begin + row) * block.pitch + channels.begin * extent.inner +
                  tile.inner.begin + part.begin;
    block.planes = channels.size();
    block.length = part.size();
    block.run_position = (channels.begin - tile.channels.begin) * length + part.begin;
    for (int k = 0; k < pass.coefficients; ++k) block.coefficients[k] = table[k] + channels.begin;
    for (int s = 0; totals && s < 2; ++s) {
      block.sums[s] = pending[s];
      for (int64_t p = 0; p < block.planes; ++p) store(pending[s] + p * kLanes<F>, Vec<F>{});
    }
    pass.sweep(pass.pass, block);
    for (int s = 0; totals && s < 2; ++s) {
      for (int64_t p = 0; p < block.planes; ++p) {
        (*totals)[s][channels.begin + p] += sum_lanes(load(pending[s] + p * kLanes<F>));
      }
    }
  };

  const int64_t vectors = ceil_div(length, kLanes<F>);
  const int64_t most_rows = totals ? kTermsInBlock / vectors : tile.outer.size();
  for_streams(tile.outer.size(), pass.streams, most_rows,
              [&](int64_t row, int64_t rows, int64_t streams, int64_t rows_apart) {
                block.rows = rows;
                block.streams = streams;
                block.apart = rows_apart * block.pitch;
                const int64_t parts = totals ? ceil_div(vectors * streams, kTermsInBlock) : 1;
                if (parts == 1) return sweep(row, tile.channels, {0, length});
                for (int64_t c = tile.channels.begin; c < tile.channels.end; ++c) {
                  for (int64_t i = 0; i < parts; ++i) {
                    sweep(row, {c, c + 1}, piece(length, parts, {i, i + 1}, kLanes<F>));
                  }
                }
              });
}

// A row of columns is `fold` rows of the tile, and each of those holds `inner` values a channel.
template <class F>
class ColumnWalk {
 public:
  ColumnWalk(const Tiling& tiling, const Tile& tile)
      : tile_(tile),
        prefetch_distance_(tiling.prefetch_distance()),
        inner_(tiling.extent().inner),
        fold_(tiling.fold()),
        row_(tile.channels.size() * inner_),
        row_pitch_(tiling.extent().channels * inner_),
        padded_width_(round_up(fold_ * row_, kLanes<F>)) {}

  void run(const ChannelTable<F>& table, const ErasedPass<F>& pass, const SumRows* totals) {
    Block<F> block{};
    block.pitch = fold_ * row_pitch_;
    block.lookahead = lookahead(prefetch_distance_, fold_ * row_, block.pitch);
    for (int k = 0; k < pass.coefficients; ++k) {
      spread(table[k], coefficients_[k]);
      block.coefficients[k] = coefficients_[k];
    }
    for (int s = 0; totals && s < 2; ++s) {
      std::fill_n(column_totals_[s], padded_width_, 0.0);
      block.sums[s] = pending_[s];
    }

    const auto sweep = [&](int64_t row, int64_t rows, int64_t streams, int64_t rows_apart) {
      block.first =
          tile_.outer.begin * row_pitch_ + row * block.pitch + tile_.channels.begin * inner_;
      block.rows = rows;
      block.streams = streams;
      block.apart = rows_apart * block.pitch;
      for (int s = 0; totals && s < 2; ++s) std::fill_n(pending_[s], padded_width_, F{0});
      pass.sweep(pass.pass, block);
      for (int s = 0; totals && s < 2; ++s) {
        for (int64_t i = 0; i < padded_width_; ++i) column_totals_[s][i] += pending_[s][i];
      }
    };
    const int64_t rows = tile_.outer.size() / fold_, unfolded = tile_.outer.size() % fold_;
    block.length = fold_ * row_;
    for_streams(rows, pass.streams, totals ? kTermsInBlock : rows, sweep);
    block.length = unfolded * row_;
    if (unfolded > 0) sweep(rows, 1, 1, 1);
    for (int s = 0; totals && s < 2; ++s) gather(column_totals_[s], (*totals)[s]);
  }

 private:
  void spread(const F* by_channel, F* by_column) const {
    by_channel += tile_.channels.begin;
    if (inner_ == 1) std::copy_n(by_channel, row_, by_column);
    for (int64_t c = 0; inner_ > 1 && c < tile_.channels.size(); ++c) {
      std::fill_n(by_column + c * inner_, inner_, by_channel[c]);
    }
    for (int64_t filled = row_; filled < padded_width_; filled *= 2) {
      std::copy_n(by_column, std::min(filled, padded_width_ - filled), by_column + filled);
    }
  }

  void gather(const double* by_column, double* by_channel) const {
    const int64_t channels = tile_.channels.size();
    by_channel += tile_.channels.begin;
    for (int64_t copy = 0; copy < fold_; ++copy, by_column += row_) {
      if (inner_ == 1) {
        for (int64_t c = 0; c < channels; ++c) by_channel[c] += by_column[c];
        continue;
      }
      for (int64_t c = 0; c < channels; ++c) {
        Vec<double> sum{};
        for_each_vector<double>(inner_, [&](int64_t i, auto lanes) {
          sum = sum + load(by_column + c * inner_ + i, lanes);
        });
        by_channel[c] += sum_lanes(sum);
      }
    }
  }

  // The extra vector keeps the rows from sharing cache sets.
  static constexpr int64_t kWidth = kMaxColumns + kLanes<F>;

  const Tile tile_;
  const int64_t prefetch_distance_, inner_, fold_, row_, row_pitch_, padded_width_;
  alignas(64) F coefficients_[kAllCoefficients][kWidth];
  alignas(64) F pending_[2][kWidth];
  alignas(64) double column_totals_[2][kWidth];
};

}  // namespace

template <class F>
void walk_erased(const Tiling& tiling, const Tile& tile, const ChannelTable<F>& table,
                 const ErasedPass<F>& pass, const SlabSums* sums) {
  const SumRows rows = sums ? sums->cleared(tile.slab, tile.channels) : SumRows{};
  const SumRows* totals = sums ? &rows : nullptr;
  if (tiling.by_columns()) {
    ColumnWalk<F>(tiling, tile).run(table, pass, totals);
  } else {
    walk_planes(tiling, tile, table, pass, totals);
  }
}

template void walk_erased(const Tiling&, const Tile&, const ChannelTable<float>&,
                          const ErasedPass<float>&, const SlabSums*);
template void walk_erased(const Tiling&, const Tile&, const ChannelTable<double>&,
                          const ErasedPass<double>&, const SlabSums*);

}  // namespace lrn_bn::cpu
