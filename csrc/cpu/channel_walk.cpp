#include "cpu/channel_walk.h"

namespace lrn_bn::cpu {
namespace {

// A lane adds at most this many terms in the compute type before they go into a double.
constexpr int64_t kTermsInBlock = 64;

constexpr int64_t kMostSumsAPlace = 4;  // two pairs with two, or one with more

// For a walk that covers `run` elements, then goes on `pitch` after where that run began.
Lookahead lookahead(int64_t distance, int64_t run, int64_t pitch) {
  distance = std::min(distance, run);
  return {run - distance, distance, pitch - run + distance};
}

// Runs a Pass over blocks.
template <class F>
class Sweeper {
 public:
  explicit Sweeper(const ErasedPass<F>& pass) : pass_(pass), streams_(pass.streams) {}

  // Deals `rows` rows out to streams of equal length, and calls sweep(row) for each block of them
  // that a float can sum, at `terms` a row. What is left over goes as neighbours.
  template <class Sweep>
  void for_blocks(int64_t rows, int64_t terms, Sweep sweep) {
    const int64_t each = rows / streams_;
    const int64_t in_float = kTermsInBlock / (terms * std::min<int64_t>(streams_, 2));
    const int64_t step = pass_.sums > 0 ? std::max<int64_t>(in_float, 1) : each;
    for (int64_t row = 0; row < each; row += step) {
      set_rows(std::min(step, each - row), streams_, each);
      sweep(row);
    }
    if (rows % streams_ == 0) return;
    set_rows(1, rows % streams_, 1);
    sweep(each * streams_);
  }

  void set_rows(int64_t rows, int64_t streams, int64_t rows_apart) {
    block.rows = rows;
    block.streams = streams;
    block.apart = rows_apart * block.pitch;
  }

  // Calls add(s, place, vector) with the block's sum number s at each of so many places.
  template <class Add>
  void run(int64_t places, Add add) {
    const int64_t pair_size = pass_.sums * kLanes<F>;
    const int64_t place_size = pairs_of(pass_.streams) * pair_size;
    for (int64_t i = 0; i < places * place_size; i += kLanes<F>) store(pending_ + i, Vec<F>{});
    block.sums = pending_;
    pass_.sweep(pass_.pass, block);
    for (int s = 0; s < pass_.sums; ++s) {
      const F* sums = pending_ + s * kLanes<F>;
      for (int64_t place = 0; place < places; ++place, sums += place_size) {
        add(s, place, block.streams > 2 ? load(sums) + load(sums + pair_size) : load(sums));
      }
    }
  }

  Block<F> block{};

 private:
  const ErasedPass<F>& pass_;
  const int64_t streams_;
  alignas(64) F pending_[kMostSumsAPlace * kMaxColumns];
};

template <class F>
void walk_planes(const Tiling& tiling, const Tile& tile, const ChannelTable<F>& table,
                 const ErasedPass<F>& pass, const SumRows& totals) {
  static_assert(kMaxPlanesInBand * kLanes<F> <= kMaxColumns);
  const Extent& extent = tiling.extent();
  const int64_t length = tile.inner.size(), planes = tile.channels.size();
  Sweeper<F> sweeper(pass);
  Block<F>& block = sweeper.block;
  block.pitch = extent.channels * extent.inner;
  block.lookahead = lookahead(tiling.prefetch_distance(), planes * length, block.pitch);
  // One row is one stream, which needs the lines in flight of four. The next tile follows on.
  if (extent.outer == 1) block.lookahead = {0, 0, 4 * tiling.prefetch_distance()};
  block.coefficient_pitch = table.pitch();

  // Takes part of each of some planes.
  const auto sweep = [&](int64_t row, Range channels, Range part) {
    block.first = (tile.outer.begin + row) * block.pitch + channels.begin * extent.inner +
                  tile.inner.begin + part.begin;
    block.planes = channels.size();
    block.length = part.size();
    block.run_position = (channels.begin - tile.channels.begin) * length + part.begin;
    block.coefficients = table[pass.first_row] + channels.begin;
    sweeper.run(block.planes, [&](int s, int64_t plane, Vec<F> sums) {
      totals[s][channels.begin + plane] += sum_lanes(sums);
    });
  };

  const int64_t vectors = ceil_div(length, kLanes<F>);
  sweeper.for_blocks(tile.outer.size(), vectors, [&](int64_t row) {
    const int64_t terms = vectors * std::min<int64_t>(block.streams, 2);
    const int64_t parts = pass.sums > 0 ? ceil_div(terms, kTermsInBlock) : 1;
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
      : tiling_(tiling),
        tile_(tile),
        inner_(tiling.extent().inner),
        fold_(tiling.fold()),
        row_(tile.channels.size() * inner_),
        row_pitch_(tiling.extent().channels * inner_),
        padded_width_(round_up(fold_ * row_, kLanes<F>)) {}

  void run(const ChannelTable<F>& table, const ErasedPass<F>& pass, const SumRows& totals) {
    Sweeper<F> sweeper(pass);
    Block<F>& block = sweeper.block;
    block.pitch = fold_ * row_pitch_;
    block.lookahead = lookahead(tiling_.prefetch_distance(), fold_ * row_, block.pitch);
    for (int k = 0; k < pass.coefficients; ++k) {
      alignas(64) F by_column[kMaxColumns];
      spread(table[pass.first_row + k], by_column);
      for (int64_t i = 0; i < padded_width_; i += kLanes<F>) {
        store(coefficients_ + i * pass.coefficients + k * kLanes<F>, load(by_column + i));
      }
    }
    block.coefficients = coefficients_;
    for (int s = 0; s < pass.sums; ++s) std::fill_n(column_totals_[s], padded_width_, 0.0);

    const auto sweep = [&](int64_t row) {
      block.first =
          tile_.outer.begin * row_pitch_ + row * block.pitch + tile_.channels.begin * inner_;
      sweeper.run(padded_width_ / kLanes<F>, [&](int s, int64_t vector, Vec<F> sums) {
        F lanes[kLanes<F>];
        store(lanes, sums);
        for (int64_t i = 0; i < kLanes<F>; ++i)
          column_totals_[s][vector * kLanes<F> + i] += lanes[i];
      });
    };
    const int64_t rows = tile_.outer.size() / fold_, unfolded = tile_.outer.size() % fold_;
    block.length = fold_ * row_;
    sweeper.for_blocks(rows, 1, sweep);
    block.length = unfolded * row_;
    sweeper.set_rows(1, 1, 1);
    if (unfolded > 0) sweep(rows);
    for (int s = 0; s < pass.sums; ++s) gather(column_totals_[s], totals[s]);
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

  const Tiling& tiling_;
  const Tile tile_;
  const int64_t inner_, fold_, row_, row_pitch_, padded_width_;
  alignas(64) F coefficients_[kAllCoefficients * kMaxColumns];
  alignas(64) double column_totals_[kMostSums][kMaxColumns];
};

}  // namespace

template <class F>
void walk_erased(const Tiling& tiling, const Tile& tile, const ChannelTable<F>& table,
                 const ErasedPass<F>& pass, const SlabSums* sums) {
  const SumRows totals = sums ? sums->cleared(tile.slab, tile.channels) : SumRows{};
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
