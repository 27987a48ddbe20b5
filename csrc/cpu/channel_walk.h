// Walks a tile in either layout, so that each phase of a norm is written once, as a Pass:
//
//   static constexpr int kFirstRow;      // of the ChannelTable, that it reads
//   static constexpr int kCoefficients;  // how many rows it reads
//   static constexpr int kSums;          // how many sums a channel it adds to
//   static constexpr int kStreams;       // the most rows that it takes at once: 1, 2 or 4
//   LRN_BN_INLINE void operator()(Place<Lanes> place, const Vec* coefficients, Vec* sums) const;
//
// A walk is a few streams, each of which moves forwards through memory on its own. Every hardware
// prefetcher follows those, while rows that are neighbours would look to it like one stream that
// jumps back and forth. Each pair of streams has its own sums, which keeps the chains of additions
// short. Only the two inner loops are compiled for each Pass;
// channel_walk.cpp drives them.
#pragma once

#include "cpu/channel_tables.h"
#include "cpu/simd/vec.h"

namespace lrn_bn::cpu {

// The slower kernels are bound by instructions, and every stream is more code to compile.
template <class T>
constexpr int streams_for(int streams) {
  return sizeof(Compute<T>) == sizeof(float) && kRegisterBytes > 16 ? streams : 1;
}

// From a position in a run of contiguous elements, how far ahead the walk will be a little later.
struct Lookahead {
  int64_t turn;  // from this position on, that is in another run
  int64_t near;
  int64_t far;

  int64_t operator()(int64_t position) const { return position < turn ? near : far; }
};

// Rows of a tile whose sums can be held in the compute type.
template <class F>
struct Block {
  int64_t first;  // element
  int64_t streams;
  int64_t apart;  // from one stream to the next
  int64_t rows;   // in a stream
  int64_t pitch;
  int64_t planes;  // in a row; not used by columns
  int64_t length;  // of a plane, at least a vector; or of a row of columns
  int64_t run_position;
  Lookahead lookahead;
  // Planes have a table. Columns have one vector of each coefficient after another, so that one
  // register points at them all.
  const F* coefficients;
  int64_t coefficient_pitch;
  F* sums;  // for each plane or vector of columns, for each pair, one vector of each sum
};

constexpr int pairs_of(int streams) { return ceil_div(streams, 2); }

// A Pass's coefficients and sums at one place of a block, in registers.
template <class Pass, class F>
struct Visitor {
  static constexpr int kPairs = pairs_of(Pass::kStreams);
  static constexpr int kSumsAPlace = kPairs * Pass::kSums;

  const Pass& pass;
  const Block<F>& block;
  Vec<F> coefficients[kAllCoefficients];
  Vec<F> sums[kPairs][kMostSums];

  // Visits the vector at `first` in each stream. Each has instructions of its own: AMD's
  // prefetchers go by a load's address in the code, and a loop over the streams sends them astray.
  template <class Lanes>
  LRN_BN_INLINE void visit(int64_t first, int64_t position, Lanes lanes) {
    const int64_t ahead = block.lookahead(position);
#pragma GCC unroll 4
    for (int stream = 0; stream < Pass::kStreams; ++stream) {
      if (stream > 0 && LRN_BN_UNLIKELY(stream == block.streams)) break;
      const int64_t at = first + stream * block.apart;
      pass(Place<Lanes>{at, at + ahead, lanes}, coefficients, sums[stream / 2]);
    }
  }

  template <class Load>
  LRN_BN_INLINE void load_coefficients(Load load_one) {
#pragma GCC unroll 8
    for (int k = 0; k < Pass::kCoefficients; ++k) coefficients[Pass::kFirstRow + k] = load_one(k);
  }

  // Runs `visits` with the sums at `place` in registers.
  template <class Visits>
  LRN_BN_INLINE void summing_at(int64_t place, Visits visits) {
    F* const pending = block.sums + place * kSumsAPlace;
    for_sums([&](Vec<F>& sum, int index) { sum = load(pending + index * kLanes<F>); });
    visits();
    for_sums([&](Vec<F>& sum, int index) { store(pending + index * kLanes<F>, sum); });
  }

  template <class Body>
  LRN_BN_INLINE void for_sums(Body body) {
#pragma GCC unroll 2
    for (int pair = 0; pair < kPairs; ++pair) {
      if (pair > 0 && block.streams <= 2) break;
#pragma GCC unroll 4
      for (int s = 0; s < Pass::kSums; ++s) body(sums[pair][s], pair * Pass::kSums + s);
    }
  }
};

// Vectors run along planes, with one channel's coefficients in every lane. A plane's last vector
// overlaps the one before, which is far cheaper than a masked store on AMD.
template <class Pass, class F>
LRN_BN_HOT_LOOP void sweep_planes(const void* erased_pass, const Block<F>& shared_block) {
  // Local copies cannot be changed by the loop's stores, so they can live in registers.
  const Pass pass = *static_cast<const Pass*>(erased_pass);
  const Block<F> block = shared_block;
  const int64_t last = block.length - kLanes<F>;
  const LastLanes rest{static_cast<int>(block.length % kLanes<F>)};
  Visitor<Pass, F> visitor{pass, block, {}, {}};
  for (int64_t row = 0; row < block.rows; ++row) {
    int64_t at = block.first + row * block.pitch, position = block.run_position;
    for (int64_t plane = 0; plane < block.planes; ++plane) {
      visitor.load_coefficients(
          [&](int k) { return splat(block.coefficients[k * block.coefficient_pitch + plane]); });
      const auto visit = [&](int64_t i, auto lanes) { visitor.visit(at + i, position + i, lanes); };
      if constexpr (Pass::kSums > 0) {
        visitor.summing_at(plane * kLanes<F>, [&] {
          for (int64_t i = 0; i <= last; i += kLanes<F>) visit(i, AllLanes{});
          if (rest.count != 0) visit(last, rest);
        });
      } else {
        for (int64_t i = 0; i < block.length; i += kLanes<F>) visit(std::min(i, last), AllLanes{});
      }
      at += block.length;
      position += block.length;
    }
  }
}

// Vectors run across columns, each with its own coefficients.
template <class Pass, class F>
LRN_BN_HOT_LOOP void sweep_columns(const void* erased_pass, const Block<F>& shared_block) {
  const Pass pass = *static_cast<const Pass*>(erased_pass);
  const Block<F> block = shared_block;
  Visitor<Pass, F> visitor{pass, block, {}, {}};
  for (int64_t row = 0; row < block.rows; ++row) {
    const int64_t first = block.first + row * block.pitch;
    for_each_vector<F>(block.length, [&](int64_t column, auto lanes) {
      const F* coefficients = block.coefficients + column * Pass::kCoefficients;
      visitor.load_coefficients([&](int k) { return load(coefficients + k * kLanes<F>); });
      visitor.summing_at(column, [&] { visitor.visit(first + column, column, lanes); });
    });
  }
}

template <class F>
struct ErasedPass {
  const void* pass;
  void (*sweep)(const void* pass, const Block<F>& block);
  int first_row;
  int coefficients;
  int sums;
  int64_t streams;
};

// Leaves the tile's sums in its slab of `sums`, unless that is null.
template <class F>
void walk_erased(const Tiling& tiling, const Tile& tile, const ChannelTable<F>& table,
                 const ErasedPass<F>& pass, const SlabSums* sums);

template <class Pass, class F>
void walk(const Tiling& tiling, const Tile& tile, const ChannelTable<F>& table, const Pass& pass,
          const SlabSums* sums = nullptr) {
  const auto sweep = tiling.by_columns() ? sweep_columns<Pass, F> : sweep_planes<Pass, F>;
  walk_erased<F>(tiling, tile, table,
                 {&pass, sweep, Pass::kFirstRow, Pass::kCoefficients, Pass::kSums, Pass::kStreams},
                 sums);
}

}  // namespace lrn_bn::cpu
