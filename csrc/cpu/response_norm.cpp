// GRN, forward and backward: two passes over each piece, of which the second comes from cache.
//
// The sums are of x times its channel's unit. That is 1, unless the squares leave float's range.
#include "core/response.h"
#include "cpu/piece_work.h"

namespace lrn_bn::cpu {
namespace {

// The table's rows: y = x * gain + offset, and dx = dy * gain + x * unit * tilt.
enum Row { kUnit, kTilt, kOwnGain, kOwnOffset };
enum Sum { kSquares, kProducts, kGradients };

template <class T, bool kHasGradients>
struct SumsPass {
  using V = Vec<Compute<T>>;
  static constexpr int kFirstRow = kUnit;
  static constexpr int kCoefficients = 1;
  static constexpr int kSums = kHasGradients ? 3 : 1;
  static constexpr int kStreams = streams_for<T>(kHasGradients ? 2 : 4);

  const T *x, *dy;

  template <class Place>
  LRN_BN_INLINE void operator()(Place place, const V* coefficients, V* sums) const {
    V value = keep(load(x, place) * coefficients[kUnit], place.lanes);
    sums[kSquares] = fma(value, value, sums[kSquares]);
    if constexpr (kHasGradients) {
      V gradient = keep(load(dy, place), place.lanes);
      sums[kProducts] = fma(gradient, value, sums[kProducts]);
      sums[kGradients] = sums[kGradients] + gradient;
    }
  }
};

template <class T>
struct OutputPass {
  using V = Vec<Compute<T>>;
  static constexpr int kFirstRow = kOwnGain;
  static constexpr int kCoefficients = 2;
  static constexpr int kSums = 0;
  static constexpr int kStreams = streams_for<T>(2);

  const T* x;
  Destination<T> y;

  template <class Place>
  LRN_BN_INLINE void operator()(Place place, const V* coefficients, V*) const {
    y.store(fma(load(x, place), coefficients[kOwnGain], coefficients[kOwnOffset]), place);
  }
};

template <class T>
struct DxPass {
  using V = Vec<Compute<T>>;
  static constexpr int kFirstRow = kUnit;
  static constexpr int kCoefficients = 3;
  static constexpr int kSums = 0;
  static constexpr int kStreams = streams_for<T>(2);

  const T *x, *dy;
  Destination<T> dx;

  template <class Place>
  LRN_BN_INLINE void operator()(Place place, const V* coefficients, V*) const {
    V through_length = load(x, place) * coefficients[kUnit] * coefficients[kTilt];
    dx.store(fma(load(dy, place), coefficients[kOwnGain], through_length), place);
  }
};

// Returns whether any unit has changed. A channel of zeros cannot be told from one of tiny values.
template <class F>
LRN_BN_HOT_LOOP bool choose_units(const double* squares, F* units, int64_t channels) {
  if (sizeof(F) == sizeof(double)) return false;
  int64_t unfit = 0;
  for (int64_t c = 0; c < channels; ++c) {
    unfit += (squares[c] < kLeastSquares) | (squares[c] > kMostSquares);
  }
  for (int64_t c = 0; unfit > 0 && c < channels; ++c) {
    units[c] = squares[c] < kLeastSquares ? 0x1p100 : squares[c] > kMostSquares ? 0x1p-80 : 1;
  }
  return unfit > 0;
}

template <class T, class Pass>
SumRows sum_once(const PieceWork<T>& work, const ChannelTable<Compute<T>>& units, const Pass& pass,
                 const SlabSums& sums) {
  work.share.for_tiles([&](const Tile& tile) { walk(work.tiling, tile, units, pass, &sums); });
  return sums.total({0, work.piece.extent.channels});
}

template <class T, class Pass>
SumRows take_sums(const PieceWork<T>& work, const Pass& pass, const SlabSums& sums) {
  const int64_t channels = work.piece.extent.channels;
  std::fill_n(work.table[kUnit], channels, 1);
  const SumRows totals = sum_once(work, work.table, pass, sums);
  if (!choose_units(totals[kSquares], work.table[kUnit], channels)) return totals;
  return sum_once(work, work.table, pass, sums);
}

// Sums dy * x * unit in double, for each channel where that has left float's range.
template <class T>
void mend_products(const PieceWork<T>& work, const T* dy, const SumRows& totals) {
  const Extent& extent = work.piece.extent;
  double* const p = totals[kProducts];
  const auto is_unfit = [&](int64_t c) { return !products_fit(p[c]) & (totals[kSquares][c] != 0); };
  int64_t unfit = 0;
  for (int64_t c = 0; c < extent.channels; ++c) unfit += is_unfit(c);
  if (unfit == 0) return;
  // The usual cause is a dy of zeros, as of a dropped sample, which needs no slow sum.
  const ChannelTable<float> growth(1, extent.channels);
  std::fill_n(growth[kUnit], extent.channels, 0x1p100);
  const SlabSums sums(work.tiling, 1);
  const double* const of_dy =
      sum_once(work, growth, SumsPass<T, false>{dy, nullptr}, sums)[kSquares];
  for (int64_t c = 0; c < extent.channels; ++c) {
    if (!is_unfit(c) || of_dy[c] == 0) continue;
    double sum = 0;
    for (int64_t o = 0; o < extent.outer; ++o) {
      const int64_t first = (o * extent.channels + c) * extent.inner;
      for (int64_t i = first; i < first + extent.inner; ++i)
        sum += double{widen(dy[i])} * widen(work.x[i]);
    }
    p[c] = sum * work.table[kUnit][c];
  }
}

// The arithmetic between the passes, for one sample. Its loops are plain enough to be vectorised.
template <class F>
class Sample {
 public:
  Sample(const ResponseNorm& norm, const ChannelTable<double>& parameters,
         const ChannelTable<F>& table, const SumRows& totals, int64_t first)
      : size_(norm.groups.size),
        first_(first),
        scale_(parameters[0]),
        offset_(parameters[1]),
        table_(table),
        totals_(totals),
        lengths_(totals[kSquares] + first) {
    const F* const unit = row(kUnit);
    for (int64_t c = 0; c < size_; ++c) lengths_[c] = std::sqrt(lengths_[c]) * (1 / unit[c]);
    response_ = {1 / (mean_of([&](int64_t c, auto lanes) { return load(lengths_ + c, lanes); }) +
                      norm.epsilon)};
    F* const gain = row(kOwnGain);
    for (int64_t c = 0; c < size_; ++c) gain[c] = response_.gain(scale_[c], lengths_[c]);
  }

  void set_offsets() const { std::copy_n(offset_, size_, row(kOwnOffset)); }

  void set_tilts(double* scale_terms, double* offset_terms) const {
    const Response response = response_;
    F *const unit = row(kUnit), *const tilt = row(kTilt);
    double* const p = totals_[kProducts] + first_;
    for (int64_t c = 0; c < size_; ++c) p[c] *= 1 / unit[c];
    for (int64_t c = 0; c < size_; ++c) scale_terms[c] = p[c] * response.ratio(lengths_[c]);
    std::copy_n(totals_[kGradients] + first_, size_, offset_terms);
    const double mean = mean_of([&](int64_t c, auto lanes) {
      return load(scale_ + c, lanes) * load(scale_terms + c, lanes);
    });
    set_units_for_dx();
    for (int64_t c = 0; c < size_; ++c) {
      const double length = lengths_[c] * unit[c] + (lengths_[c] == 0 ? INFINITY : 0);
      tilt[c] = response.length_gradient(scale_[c], p[c], mean) / length;
    }
  }

 private:
  F* row(Row which) const { return table_[which] + first_; }

  // Near 1 / g. A tilt is then of the size of h, and fits F if that does.
  void set_units_for_dx() const {
    constexpr F kLeast = std::numeric_limits<F>::min();
    F* const unit = row(kUnit);
    std::copy_n(lengths_, size_, unit);
    for_each_vector<F>(size_, [&](int64_t c, auto lanes) {
      const Vec<F> length = at_most(at_least(load(unit + c, lanes), kLeast), 1 / kLeast);
      store(unit + c, splat(F{1}) / length, lanes);
    });
  }

  template <class Term>
  double mean_of(Term term) const {
    Vec<double> sum{};
    for_each_vector<double>(size_, [&](int64_t c, auto lanes) { sum = sum + term(c, lanes); });
    return sum_lanes(sum) / size_;
  }

  const int64_t size_, first_;
  const double *const scale_, *const offset_;
  const ChannelTable<F>& table_;
  const SumRows& totals_;
  double* const lengths_;
  Response response_;
};

ChannelTable<double> parameters_of(const ResponseNorm& norm) {
  ChannelTable<double> parameters(2, norm.groups.size);
  for (int64_t c = 0; c < norm.groups.size; ++c) {
    parameters[0][c] = norm.scale.get_or(c, 1);
    parameters[1][c] = norm.offset.get_or(c, 0);
  }
  return parameters;
}

template <class T>
void forward(const ResponseNormArgs& args, const ChannelTable<double>& parameters,
             const PieceWork<T>& work) {
  const SlabSums sums(work.tiling, 1);
  const SumRows totals = take_sums(work, SumsPass<T, false>{work.x, nullptr}, sums);
  for (int64_t first = 0; first < work.piece.extent.channels; first += args.norm.groups.size) {
    Sample(args.norm, parameters, work.table, totals, first).set_offsets();
  }
  work.write_result(work.own(args.y), [&](const TileWork<T>& tile) {
    walk(tile.tiling, tile.tile, tile.table, OutputPass<T>{work.x, tile.result});
  });
}

template <class T>
void backward(const ResponseNormGradArgs& args, const ChannelTable<double>& parameters,
              const PieceWork<T>& work, T* dx) {
  const T* const dy = work.own(args.dy);
  const SlabSums sums(work.tiling, 3);
  const SumRows totals = take_sums(work, SumsPass<T, true>{work.x, dy}, sums);
  if constexpr (!std::is_same_v<T, double>) mend_products(work, dy, totals);
  const int64_t size = args.norm.groups.size, before = work.piece.groups.begin * size;
  for (int64_t first = 0; first < work.piece.extent.channels; first += size) {
    Sample(args.norm, parameters, work.table, totals, first)
        .set_tilts(args.scale_terms + before + first, args.offset_terms + before + first);
  }
  work.write_result(dx, [&](const TileWork<T>& tile) {
    walk(tile.tiling, tile.tile, tile.table, DxPass<T>{work.x, dy, tile.result});
  });
}

}  // namespace
}  // namespace lrn_bn::cpu

namespace lrn_bn::entries {

void response_norm(const ResponseNormArgs& args, Context& context) {
  const auto parameters = cpu::parameters_of(args.norm);
  cpu::for_each_piece(args.norm, args.norm.x, nullptr, context,
                      [&](const auto& work, auto) { cpu::forward(args, parameters, work); });
}

void response_norm_grad(const ResponseNormGradArgs& args, Context& context) {
  const auto parameters = cpu::parameters_of(args.norm);
  cpu::for_each_piece(args.norm, args.norm.x, args.dx, context, [&](const auto& work, auto dx) {
    cpu::backward(args, parameters, work, dx);
  });
}

}  // namespace lrn_bn::entries
