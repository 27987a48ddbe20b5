// Walks a tile in either layout, so that each phase of a norm is written once, as a Pass:
//
//   static constexpr int kCoefficients;  // how many rows of the ChannelTable it reads
//   static constexpr bool kSums;         // whether it adds to two sums a channel
//   static constexpr int kStreams;       // how many rows it takes at once
//   void prefetch(int64_t at) const;
//   void operator()(int64_t at, Lanes lanes, const Vec* coefficients, Vec* sums) const;
//
// A walk is a few streams, each of which moves forwards through memory on its own. Every hardware
// prefetcher follows those, while rows that are neighbours would look to it like one stream that
// jumps back and forth. Only the two inner loops are compiled for each Pass;
// channel_walk.cpp drives them.
#pragma once

#include "cpu/channel_tables.h"
#include "cpu/simd/vec.h"

namespace lrn_bn::cpu {

// More streams share each load of the coefficients and keep more of memory busy, but all their
// lines may fall in one set of an 8-way cache. 16-bit data is bound by instructions first.
template <class T>
constexpr int streams_for(int tensors) {
  return tensors > 2 && sizeof(T) > 2 ? 2 : 4;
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
  const F* coefficients[kAllCoefficients];  // one value a plane, or a column
  F* sums[2];                               // one vector a plane, or one value a column
};

// Visits the vector at `first` in each stream.
template <bool kPrefetches, class Pass, class F, class Lanes>
LRN_BN_INLINE void visit_streams(const Pass& pass, const Block<F>& block, int64_t first,
                                 int64_t position, Lanes lanes, const Vec<F>* coefficients,
                                 Vec<F>* sums) {
  const int64_t ahead = block.lookahead(position), end = first + block.streams * block.apart;
  int64_t at = first;
  do {
    if constexpr (kPrefetches) pass.prefetch(at + ahead);
    pass(at, lanes, coefficients, sums);
  } while ((at += block.apart) != end);
}

// Vectors run along planes, with one channel's coefficients in every lane. A plane's last vector
// overlaps the one before, which is far cheaper than a masked store on AMD.
template <bool kPrefetches, class Pass, class F>
LRN_BN_HOT_LOOP void sweep_planes(const void* erased_pass, const Block<F>& shared_block) {
  // Local copies cannot be changed by the loop's stores, so they can live in registers.
  const Pass pass = *static_cast<const Pass*>(erased_pass);
  const Block<F> block = shared_block;
  const int64_t last = block.length - kLanes<F>;
  const LastLanes rest{static_cast<int>(block.length % kLanes<F>)};
  for (int64_t row = 0; row < block.rows; ++row) {
    int64_t at = block.first + row * block.pitch, position = block.run_position;
    for (int64_t plane = 0; plane < block.planes; ++plane) {
      Vec<F> coefficients[kAllCoefficients], sums[2];
#pragma GCC unroll 5
      for (int k = 0; k < Pass::kCoefficients; ++k) {
        coefficients[k] = splat(block.coefficients[k][plane]);
      }
      const auto visit = [&](int64_t i, auto lanes) {
        visit_streams<kPrefetches>(pass, block, at + i, position + i, lanes, coefficients, sums);
      };
      if constexpr (Pass::kSums) {
        sums[0] = load(block.sums[0] + plane * kLanes<F>);
        sums[1] = load(block.sums[1] + plane * kLanes<F>);
        for (int64_t i = 0; i <= last; i += kLanes<F>) visit(i, AllLanes{});
        if (rest.count != 0) visit(last, rest);
        store(block.sums[0] + plane * kLanes<F>, sums[0]);
        store(block.sums[1] + plane * kLanes<F>, sums[1]);
      } else {
        for (int64_t i = 0; i < block.length; i += kLanes<F>) visit(std::min(i, last), AllLanes{});
      }
      at += block.length;
      position += block.length;
    }
  }
}

// Vectors run across columns, each with its own coefficients.
template <bool kPrefetches, class Pass, class F>
LRN_BN_HOT_LOOP void sweep_columns(const void* erased_pass, const Block<F>& shared_block) {
  const Pass pass = *static_cast<const Pass*>(erased_pass);
  const Block<F> block = shared_block;
  for (int64_t row = 0; row < block.rows; ++row) {
    const int64_t first = block.first + row * block.pitch;
    for_each_vector<F>(block.length, [&](int64_t column, auto lanes) {
      Vec<F> coefficients[kAllCoefficients], sums[2];
#pragma GCC unroll 5
      for (int k = 0; k < Pass::kCoefficients; ++k) {
        coefficients[k] = load(block.coefficients[k] + column);
      }
      if constexpr (Pass::kSums) {
        sums[0] = load(block.sums[0] + column);
        sums[1] = load(block.sums[1] + column);
      }
      visit_streams<kPrefetches>(pass, block, first + column, column, lanes, coefficients, sums);
      if constexpr (Pass::kSums) {
        store(block.sums[0] + column, sums[0]);
        store(block.sums[1] + column, sums[1]);
      }
    });
  }
}

template <class F>
struct ErasedPass {
  const void* pass;
  void (*sweep)(const void* pass, const Block<F>& block);
  int coefficients;
  int64_t streams;
};

// Leaves the tile's sums in its slab of `sums`, unless that is null.
template <class F>
void walk_erased(const Tiling& tiling, const Tile& tile, const ChannelTable<F>& table,
                 const ErasedPass<F>& pass, const SlabSums* sums);

template <class Pass, class F>
void walk(const Tiling& tiling, const Tile& tile, const ChannelTable<F>& table, const Pass& pass,
          const SlabSums* sums = nullptr) {
  auto sweep = tiling.by_columns() ? sweep_columns<true, Pass, F> : sweep_planes<true, Pass, F>;
  // The slower kernels are not compiled twice: a distance of 0 fetches what is loaded anyway.
  if constexpr (sizeof(F) == sizeof(float) && kRegisterBytes > 16) {
    if (tiling.prefetch_distance() == 0) {
      sweep = tiling.by_columns() ? sweep_columns<false, Pass, F> : sweep_planes<false, Pass, F>;
    }
  }
  walk_erased<F>(tiling, tile, table, {&pass, sweep, Pass::kCoefficients, Pass::kStreams}, sums);
}

}  // namespace lrn_bn::cpu
