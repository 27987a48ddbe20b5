// Layer and RMS norm, forward and backward. Backward takes the statistics again, from cache.
#include "core/pixel.h"
#include "cpu/pixel_walk.h"
#include "cpu/simd/destination.h"
#include "cpu/simd/math.h"

namespace lrn_bn::cpu {
namespace {

// What each thread reads of a call.
template <class F>
struct Call {
  Call(const PixelNorm& norm, const Context& context)
      : prefetches(context.memory_access().prefetches),
        formula(norm),
        activation(norm.activation),
        negative_slope(static_cast<F>(norm.negative_slope)),
        parameters(2, round_up(norm.extent.channels, kLanes<F>)) {
    std::fill_n(parameters[0], 2 * parameters.pitch(), F{0});
    for (int64_t c = 0; c < norm.extent.channels; ++c) {
      parameters[0][c] = static_cast<F>(norm.scale.get_or(c, 1));
      parameters[1][c] = static_cast<F>(norm.offset.get_or(c, 0));
    }
  }

  const bool prefetches;
  const PixelFormula<F> formula;
  const Activation activation;
  const F negative_slope;
  const ChannelTable<F> parameters;
};

// One thread's working memory, and the passes over its present tile. RMS norm is compiled apart, as
// leaving out the mean saves it a tenth of its time.
template <class F, template <class> class Walk, bool kCenters>
class Worker {
  using V = Vec<F>;
  using Formulas = Activations<VectorMath<F>>;
  enum Row { kUnit, kShift, kSum, kSquares, kGain, kBias, kTiltShare, kBetterUnit, kRows };

 public:
  Worker(const Call<F>& call, const Walk<F>& walk, bool has_gradients)
      : call_(call),
        walk_(walk),
        values_(walk.buffer_size()),
        gradients_(has_gradients ? walk.buffer_size() : 0),
        scratch_(walk.scratch_size()),
        pixels_(kRows, round_up(walk.most_pixels(), kLanes<F>)) {
    std::fill_n(pixels_[0], kRows * pixels_.pitch(), F{0});
  }

  // Stages the tile, and takes its statistics.
  template <class X>
  void read(const X* x, int64_t index) {
    tile_ = walk_.tile(index);
    const int64_t to_next = call_.prefetches ? walk_.tile(index + 1).first - tile_.first : 0;
    next_x_ = {reinterpret_cast<uintptr_t>(x) + to_next * sizeof(X), sizeof(X)};
    std::fill_n(pixels_[kUnit], tile_.pixels, F{1});
    const auto start_at_first_channel = [&] {
      for (int64_t p = 0; kCenters && p < tile_.pixels; ++p) {
        pixels_[kShift][p] = widen(x[tile_.first + p * walk_.pixel_stride()]) * pixels_[kUnit][p];
      }
    };
    start_at_first_channel();
    if (take_statistics([x](auto spot) { return load(x, place_of(spot)); })) return;
    std::copy_n(pixels_[kBetterUnit], tile_.pixels, pixels_[kUnit]);
    start_at_first_channel();
    take_statistics([values = values_.data(), unit = pixels_[kUnit]](auto spot) {
      return load(values + spot.slot) * spot.of_pixel(unit);
    });
  }

  template <class T>
  void write_output(const Destination<T>& y) const {
    const Reader read = reader();
    sweep<0, 0>({}, [read, y, next = next_x_](auto spot, V*, V*) {
      next.fetch(spot.at);
      const V z = read.before_activation(spot, read.normalized(spot));
      y.store(Formulas::value(read.activation, z, splat(read.negative_slope)), place_of(spot));
    });
  }

  // Leaves n and g in the buffers.
  template <class T>
  void sum_gradients(const T* dy, double* scale_terms, double* offset_terms) const {
    const Reader read = reader();
    const SweepSums<F> sums{{pixels_[kSquares], pixels_[kSum]}, {scale_terms, offset_terms}};
    sweep<1 + kCenters, 2>(sums, [read, dy, gradients = gradients_.data(), next = next_x_](
                                     auto spot, V* of_pixel, V* of_channel) {
      next.fetch(spot.at);
      V n = read.normalized(spot), dz = load(dy, place_of(spot));
      dz = Formulas::gradient(read.activation, dz, read.before_activation(spot, n),
                              splat(read.negative_slope));
      n = keep(n, spot.lanes);
      dz = keep(dz, spot.lanes);
      V g = dz * spot.of_channel(read.scale);
      store(read.values + spot.slot, n);
      store(gradients + spot.slot, g);
      of_pixel[0] = fma(g, n, of_pixel[0]);
      if constexpr (kCenters) of_pixel[1] = of_pixel[1] + g;
      of_channel[0] = fma(dz, n, of_channel[0]);
      of_channel[1] = of_channel[1] + dz;
    });
  }

  template <class X>
  void write_dx(const Destination<X>& dx) const {
    F *const mean = pixels_[kSum], *const tilt = pixels_[kSquares], *const gain = pixels_[kGain];
    for (int64_t p = 0; p < tile_.pixels; p += kLanes<F>) {
      if constexpr (kCenters) store(mean + p, load(mean + p) * splat(call_.formula.share));
      store(tilt + p, -load(tilt + p) * load(pixels_[kTiltShare] + p));
      store(gain + p, load(gain + p) * load(pixels_[kUnit] + p));
    }
    sweep<0, 0>({}, [=, n = values_.data(), g = gradients_.data()](auto spot, V*, V*) {
      V centered = load(g + spot.slot);
      if constexpr (kCenters) centered = centered - spot.of_pixel(mean);
      centered = fma(load(n + spot.slot), spot.of_pixel(tilt), centered);
      dx.store(centered * spot.of_pixel(gain), place_of(spot));
    });
  }

 private:
  // The pass with the activation is bound by arithmetic, so it also fetches the next tile's x.
  struct NextTile {
    uintptr_t address, element_bytes;

    LRN_BN_INLINE void fetch(int64_t at) const {
      prefetch(reinterpret_cast<const F*>(address + at * element_bytes), 0);
    }
  };

  struct Reader {
    F* values;
    const F *shift, *gain, *bias, *scale, *offset;
    Activation activation;
    F negative_slope;

    template <class Spot>
    LRN_BN_INLINE V normalized(Spot spot) const {
      if constexpr (!kCenters) return load(values + spot.slot) * spot.of_pixel(gain);
      return fma(load(values + spot.slot) - spot.of_pixel(shift), spot.of_pixel(gain),
                 spot.of_pixel(bias));
    }

    template <class Spot>
    LRN_BN_INLINE V before_activation(Spot spot, V n) const {
      return fma(n, spot.of_channel(scale), spot.of_channel(offset));
    }
  };

  Reader reader() const {
    return {values_.data(),      pixels_[kShift],     pixels_[kGain],   pixels_[kBias],
            call_.parameters[0], call_.parameters[1], call_.activation, call_.negative_slope};
  }

  template <class Lanes>
  static LRN_BN_INLINE Place<Lanes> place_of(const Place<Lanes>& spot) {
    return spot;
  }

  template <int kPixelSums, int kChannelSums, class Visit>
  void sweep(const SweepSums<F>& sums, Visit visit) const {
    walk_.template sweep<kPixelSums, kChannelSums>(tile_, sums, scratch_.data(), visit);
  }

  // Returns whether every pixel's unit will do.
  template <class Source>
  bool take_statistics(Source source) const {
    F *const values = values_.data(), *const shift = pixels_[kShift], *const sum = pixels_[kSum];
    F* const squares = pixels_[kSquares];
    if constexpr (!kCenters) {
      sweep<1, 0>({{squares}, {}}, [=](auto spot, V* sums, V*) {
        V value = source(spot);
        store(values + spot.slot, value);
        sums[0] = fma(value, value, sums[0]);
      });
    } else {
      sweep<1, 0>({{sum}, {}}, [=](auto spot, V* sums, V*) {
        V value = source(spot);
        store(values + spot.slot, value);
        sums[0] = sums[0] + keep(value - spot.of_pixel(shift), spot.lanes);
      });
      for (int64_t p = 0; p < tile_.pixels; p += kLanes<F>) {
        store(shift + p, fma(load(sum + p), splat(call_.formula.share), load(shift + p)));
      }
      sum_around_means();
    }
    return finish_statistics();
  }

  void sum_around_means() const {
    const Reader read = reader();
    sweep<2, 0>({{pixels_[kSum], pixels_[kSquares]}, {}}, [read](auto spot, V* sums, V*) {
      V shifted = keep(load(read.values + spot.slot) - spot.of_pixel(read.shift), spot.lanes);
      sums[0] = sums[0] + shifted;
      sums[1] = fma(shifted, shifted, sums[1]);
    });
  }

  LRN_BN_HOT_LOOP bool finish_statistics() const {
    const PixelFormula<F> formula = call_.formula;
    F* const rows = pixels_[0];
    const int64_t pitch = pixels_.pitch();
    bool fits = true;
    for_each_vector<F>(tile_.pixels, [&](int64_t p, auto lanes) {
      const auto at = [&](Row row) { return rows + row * pitch + p; };
      const auto terms_at = [&](int lane) {
        const auto of = [&](Row row) { return load_register(at(row) + lane); };
        return formula.terms(of(kShift), of(kSum), of(kSquares), of(kUnit),
                             [](Reg<F> v) { return isa::sqrt(v); });
      };
      const auto low = terms_at(0), high = terms_at(kRegisterLanes<F>);
      const V better_unit = keep(V{low.better_unit, high.better_unit}, lanes, F{1});
      store(at(kGain), keep(V{low.gain, high.gain}, lanes));
      store(at(kBias), keep(V{low.bias, high.bias}, lanes));
      store(at(kTiltShare), V{low.tilt_share, high.tilt_share});
      store(at(kBetterUnit), better_unit);
      fits &= isa::all_within(better_unit, splat(F{1}).low, splat(F{1}).low);
    });
    return fits;
  }

  const Call<F>& call_;
  const Walk<F>& walk_;
  const Buffer<F> values_, gradients_, scratch_;
  const ChannelTable<F> pixels_;
  PixelTile tile_{};
  NextTile next_x_{};
};

// Calls body(X{}, T{}, walk, std::bool_constant<whether the mean is taken off>{}).
template <class Body>
void with_walk(const PixelNorm& norm, const Context& context, Body body) {
  with_float_types(norm.dtype, norm.widens, [&](auto of_x, auto element) {
    using F = Compute<decltype(of_x)>;
    const int64_t ahead = context.memory_access().prefetches ? kPrefetchBytes / sizeof(of_x) : 0;
    const auto over = [&](const auto& walk) {
      const bool centers = norm.divisor == PixelDivisor::kDeviation;
      if (centers) return body(of_x, element, walk, std::true_type{});
      body(of_x, element, walk, std::false_type{});
    };
    if (norm.extent.inner == 1) return over(RowWalk<F>(norm.extent, ahead));
    over(StripWalk<F>(norm.extent, ahead));
  });
}

template <class X, class T, bool kCenters, class F, template <class> class Walk>
void forward(const PixelNormArgs& args, const Walk<F>& walk, const Context& context) {
  const Call<F> call(args.norm, context);
  const Destination<T> y(args.y, walk.run(), context);
  const int64_t tiles = walk.tiles();
  parallel_for(context, tiles, args.norm.extent.size() / tiles, [&](int64_t begin, int64_t end) {
    Worker<F, Walk, kCenters> worker(call, walk, false);
    for (int64_t index = begin; index < end; ++index) {
      worker.read(static_cast<const X*>(args.norm.x), index);
      worker.write_output(y);
    }
    y.finish();
  });
}

// Each part has its own terms of the parameters' gradients, so no bit depends on the threads.
template <class X, class T, bool kCenters, class F, template <class> class Walk>
void backward(const PixelNormGradArgs& args, const Walk<F>& walk, Context& context) {
  constexpr int64_t kMostParts = 128, kFewestPixels = 64;
  const Call<F> call(args.norm, context);
  const Destination<X> dx(args.dx, walk.run(), context);
  const int64_t size = args.norm.extent.size(), channels = args.norm.extent.channels;
  const int64_t most = size / std::max(kElementsPerThread, kFewestPixels * channels);
  const int64_t parts = std::min({power_of_two_at_most(most), walk.tiles(), kMostParts});
  const ChannelTable<double> terms(2, parts * channels);
  parallel_for(context, parts, size / parts, [&](int64_t begin, int64_t end) {
    Worker<F, Walk, kCenters> worker(call, walk, true);
    for (int64_t part = begin; part < end; ++part) {
      double* const own[] = {terms[0] + part * channels, terms[1] + part * channels};
      for (double* sums : own) std::fill_n(sums, channels, 0.0);
      const Range tiles = piece(walk.tiles(), parts, {part, part + 1});
      for (int64_t index = tiles.begin; index < tiles.end; ++index) {
        worker.read(static_cast<const X*>(args.norm.x), index);
        worker.sum_gradients(static_cast<const T*>(args.dy), own[0], own[1]);
        worker.write_dx(dx);
      }
    }
    dx.finish();
  });
  entries::parameter_grads(
      {parts * channels,
       {{terms[0], args.scale_grad, channels}, {terms[1], args.offset_grad, channels}}},
      context);
}

}  // namespace
}  // namespace lrn_bn::cpu

namespace lrn_bn::entries {

void pixel_norm(const PixelNormArgs& args, Context& context) {
  cpu::with_walk(args.norm, context, [&](auto of_x, auto element, const auto& walk, auto centers) {
    cpu::forward<decltype(of_x), decltype(element), centers()>(args, walk, context);
  });
}

void pixel_norm_grad(const PixelNormGradArgs& args, Context& context) {
  cpu::with_walk(args.norm, context, [&](auto of_x, auto element, const auto& walk, auto centers) {
    cpu::backward<decltype(of_x), decltype(element), centers()>(args, walk, context);
  });
}

}  // namespace lrn_bn::entries
