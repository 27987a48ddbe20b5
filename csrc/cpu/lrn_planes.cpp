// LRN on a strip of each plane, stepping through the channels and touching each tensor once.
#include <vector>

#include "cpu/lrn_formula.h"
#include "cpu/lrn_layouts.h"
#include "cpu/lrn_sliding_sum.h"

namespace lrn_bn::cpu {
namespace {

constexpr int64_t kWidestStripBytes = 16384;
constexpr int64_t kWindowBudgetBytes = 262144;  // narrower strips keep a large window's rows in L2

// Cuts every plane into strips of about equal width, one task for each strip of each image.
template <class T>
struct Strips {
  using F = Compute<T>;
  static constexpr int64_t kUnit = 128 / sizeof(F);

  Strips(const Extent& extent, const LrnParameters& p, const Context& context)
      : extent(extent), window(p.before + p.after + 1) {
    const int64_t bytes = std::clamp<int64_t>(kWindowBudgetBytes / window, 128, kWidestStripBytes);
    // No result depends on the cuts, so a small batch gets more of them for more threads.
    const int64_t for_threads = ceil_div(4 * context.threads(), extent.outer);
    in_plane = std::max(ceil_div(extent.inner / kUnit, bytes / 128),
                        std::min(for_threads, extent.inner / (8 * kUnit)));
    widest = (ceil_div(extent.inner / kUnit, in_plane) + 1) * kUnit;
    ahead = in_plane == 1 ? kPrefetchBytes / sizeof(T)
                          : ceil_div(kPrefetchBytes, widest * sizeof(T)) * extent.inner;
  }

  template <class Body>
  void share_out(Context& context, Body body) const {
    parallel_for(context, extent.outer * in_plane, 2 * extent.channels * widest, body);
  }

  Range in_first_plane(int64_t task) const {
    const Range strip =
        piece(extent.inner, in_plane, {task % in_plane, task % in_plane + 1}, kUnit);
    const int64_t image = task / in_plane * extent.channels * extent.inner;
    return {image + strip.begin, image + strip.end};
  }

  Extent extent;
  int64_t window, widest, in_plane, ahead;
};

// Calls body(place in a working row, place in the strip). The last vector overlaps the one before.
template <class F, class Body>
LRN_BN_INLINE void across_strip(int64_t width, Body body) {
  for (int64_t i = 0; i < width; i += kLanes<F>) body(i, std::min(i, width - kLanes<F>));
}

template <class T, class Sum>
void push_squares(Sum& squares, const T* x, int64_t planes, int64_t inner, int64_t width) {
  for (int64_t c = 0; c < planes; ++c, x += inner) {
    auto step = squares.next();
    across_strip<Compute<T>>(
        width, [&](int64_t i, int64_t at) { step.push(i, load(x + at) * load(x + at)); });
  }
}

// A step pushes the squares of the plane `entering`, which completes the window of channel `c`.
template <class Sum, class T, class Formula>
LRN_BN_HOT_LOOP void forward_strips(const LrnArgs& args, const Strips<T> strips,
                                    const Formula formula, int64_t begin, int64_t end) {
  using F = Compute<T>;
  const int64_t channels = args.extent.channels, inner = args.extent.inner;
  const int64_t after = args.parameters.after;
  const std::vector<T> zeros(strips.widest);
  Sum squares(strips.window, strips.widest);
  for (int64_t task = begin; task < end; ++task) {
    const Range strip = strips.in_first_plane(task);
    const T* x = static_cast<const T*>(args.x) + strip.begin;
    T* y = static_cast<T*>(args.y) + strip.begin;
    squares.restart(strip.size());
    push_squares(squares, x, after, inner, strip.size());
    for (int64_t c = 0; c < channels; ++c, x += inner, y += inner) {
      const T* entering = c + after < channels ? x + after * inner : zeros.data();
      auto step = squares.next();
      across_strip<F>(strip.size(), [&](int64_t i, int64_t at) {
        prefetch_all(at + strips.ahead, entering, y);
        Vec<F> value = load(entering + at), own = load(x + at);
        store(y + at, own * formula.powers(step.push(i, value * value), own, AllLanes{}).power);
      });
    }
  }
}

// As forward, then channel `c` enters a second, mirrored window, which completes channel
// `c - before`. Until there is such a channel, the result goes to a spare row.
template <class Sum, class T, class Formula>
LRN_BN_HOT_LOOP void backward_strips(const LrnGradArgs& args, const Strips<T> strips,
                                     const Formula formula, int64_t begin, int64_t end) {
  using F = Compute<T>;
  using V = Vec<F>;
  const int64_t channels = args.extent.channels, inner = args.extent.inner;
  const int64_t before = args.parameters.before, after = args.parameters.after;
  const std::vector<T> zeros(strips.widest);
  const Buffer<T> spare(strips.widest);
  Sum squares(strips.window, strips.widest), terms(strips.window, strips.widest);
  const Buffer<F> delayed((before + 1) * strips.widest);  // dy * N^-beta, until its channel is done
  std::fill_n(delayed.data(), (before + 1) * strips.widest, F{0});
  for (int64_t task = begin; task < end; ++task) {
    const Range strip = strips.in_first_plane(task);
    const auto plane = [&](const void* tensor, int64_t c) {
      const bool exists = c >= 0 && c < channels;
      return exists ? static_cast<const T*>(tensor) + strip.begin + c * inner : zeros.data();
    };
    squares.restart(strip.size());
    terms.restart(strip.size());
    push_squares(squares, plane(args.x, 0), after, inner, strip.size());
    for (int64_t c = 0, slot = 0; c < channels + before; ++c) {
      F* newest = &delayed[slot * strips.widest];
      slot = slot == before ? 0 : slot + 1;
      const F* oldest = &delayed[slot * strips.widest];
      const T* leaving = plane(args.x, c - before);
      T* dx =
          c < before ? spare.data() : static_cast<T*>(args.dx) + strip.begin + (c - before) * inner;
      auto term_step = terms.next();
      const auto finish = [&](int64_t i, int64_t at, V term) {
        V spread = term_step.push(i, term);
        store(dx + at, formula.input_gradient(load(oldest + i), load(leaving + at), spread));
      };
      if (c >= channels) {
        across_strip<F>(strip.size(), [&](int64_t i, int64_t at) { finish(i, at, V{}); });
        continue;
      }
      const T *entering = plane(args.x, c + after), *x = plane(args.x, c), *dy = plane(args.dy, c);
      const T* y = args.y != nullptr ? plane(args.y, c) : nullptr;
      auto square_step = squares.next();
      across_strip<F>(strip.size(), [&](int64_t i, int64_t at) {
        prefetch_all(at + strips.ahead, entering, dy, dx);
        V value = load(entering + at), own = load(x + at), gradient = load(dy + at);
        Powers<F> powers = formula.powers(square_step.push(i, value * value), own, AllLanes{});
        V direct = gradient * powers.power, product = direct * own;
        store(newest + i, direct);
        if (LRN_BN_UNLIKELY(y != nullptr)) product = gradient * load(y + at);
        finish(i, at, product * powers.reciprocal);
      });
    }
  }
}

}  // namespace

bool lrn_by_planes(const LrnArgs& args, Context& context) {
  return with_formula(args.dtype, args.parameters, [&](auto element, const auto& formula) {
    using F = Compute<decltype(element)>;
    const Strips<decltype(element)> strips(args.extent, args.parameters, context);
    strips.share_out(context, [&](int64_t begin, int64_t end) {
      strips.window <= ShortSum<F>::kLongest
          ? forward_strips<ShortSum<F>>(args, strips, formula, begin, end)
          : forward_strips<LongSum<F>>(args, strips, formula, begin, end);
    });
  });
}

bool lrn_grad_by_planes(const LrnGradArgs& args, Context& context) {
  return with_formula(args.dtype, args.parameters, [&](auto element, const auto& formula) {
    using F = Compute<decltype(element)>;
    const Strips<decltype(element)> strips(args.extent, args.parameters, context);
    strips.share_out(context, [&](int64_t begin, int64_t end) {
      strips.window <= ShortSum<F>::kLongest
          ? backward_strips<ShortSum<F>>(args, strips, formula, begin, end)
          : backward_strips<LongSum<F>>(args, strips, formula, begin, end);
    });
  });
}

}  // namespace lrn_bn::cpu
