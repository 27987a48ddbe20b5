// What group norm and GRN share of their work on one piece after another.
#pragma once

#include "cpu/group_pieces.h"
#include "cpu/norm_phases.h"

namespace lrn_bn::cpu {

template <class From, class To>
LRN_BN_HOT_LOOP void convert(const From* from, To* to, int64_t size) {
  for_each_vector<Compute<To>>(
      size, [=](int64_t i, auto lanes) { store(to + i, load(from + i, lanes), lanes); });
}

// A piece's working memory, and the threads that work on it.
template <class T>
struct PieceWork {
  using F = Compute<T>;

  PieceWork(const Piece& piece, const T* x, const Context& context, const Context* threads)
      : piece(piece),
        x(x),
        context(context),
        threads(threads),
        tiling(piece.extent, sizeof(T), context),
        table(kAllCoefficients, piece.extent.channels),
        share(tiling, {0, tiling.bands()}, threads) {}

  T* own(const void* data) const {
    return data ? static_cast<T*>(const_cast<void*>(data)) + piece.first_element : nullptr;
  }

  template <class Phase>
  void write_result(T* data, Phase phase) const {
    const Destination<T> result(data, tiling.run(), context);
    const auto write = [&](const Tile& tile) {
      phase(TileWork<T>{tiling, tile, table, result});
      if (threads != nullptr) result.finish();
    };
    // A lone thread's planes are one stream, which turning back at each tile would break.
    const bool is_one_stream = threads == nullptr && piece.extent.outer == 1;
    is_one_stream ? share.for_tiles(write) : share.for_tiles_backwards(write);
  }

  const Piece& piece;
  const T* const x;  // the piece's own
  const Context& context;
  const Context* const threads;
  const Tiling tiling;
  const ChannelTable<F> table;
  const Share share;
};

// Calls body(work, dx) for each piece. No rule of the CPU's autocast widens a norm, so that has no
// loops of its own: it converts a piece at a time.
template <class Norm, class Body>
void for_each_piece(const Norm& norm, const void* x, void* dx, const Context& context, Body body) {
  with_float_types(norm.dtype, norm.widens, [&](auto of_x, auto element) {
    using X = decltype(of_x);
    using T = decltype(element);
    const auto work = [&](const Piece& piece, const Context* threads) {
      const X* const own_x = static_cast<const X*>(x) + piece.first_element;
      X* const own_dx = dx ? static_cast<X*>(dx) + piece.first_element : nullptr;
      if constexpr (std::is_same_v<X, T>) {
        body(PieceWork<T>(piece, own_x, context, threads), own_dx);
      } else {
        const int64_t size = piece.extent.size();
        const Buffer<T> wide_x(size), wide_dx(dx ? size : 0);
        convert(own_x, wide_x.data(), size);
        body(PieceWork<T>(piece, wide_x.data(), context, threads), wide_dx.data());
        if (dx) convert(wide_dx.data(), own_dx, size);
      }
    };
    Pieces(norm.groups).for_each(context, sizeof(T), work, finish_bypassing_stores);
  });
}

}  // namespace lrn_bn::cpu
