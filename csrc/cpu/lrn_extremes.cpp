// LRN one value at a time and in double, for pixels whose N the vector kernels cannot take.
#include <vector>

#include "cpu/lrn_formula.h"
#include "cpu/lrn_layouts.h"
#include "cpu/runtime.h"

namespace lrn_bn::cpu {
namespace {

using Channels = std::vector<double>;

double window_sum(const Channels& values, int64_t c, int64_t before, int64_t after) {
  const int64_t last = std::min<int64_t>(c + after, values.size() - 1);
  double sum = 0;
  for (int64_t k = std::max<int64_t>(c - before, 0); k <= last; ++k) sum += values[k];
  return sum;
}

// With a margin, as the kernels' N has been rounded.
template <class F>
bool is_extreme(double n, const OrdinaryNorms<F>& ordinary) {
  return n != 0 && is_finite(n) && !(n >= 1.001 * ordinary.low && n <= 0.999 * ordinary.high);
}

// Calls mend(pixel, N) where an N is extreme. pixel(tensor) gives that pixel's channels.
template <class Args, class Mend>
void for_extreme_pixels(const Args& args, Context& context, Mend mend) {
  const Extent& extent = args.extent;
  const LrnParameters& p = args.parameters;
  const OrdinaryNorms<float> in_float(p.beta);
  const OrdinaryNorms<double> in_double(p.beta);
  int64_t element_bytes = 0;
  with_float_type(args.dtype, [&](auto element) { element_bytes = sizeof(element); });
  const auto mend_range = [&](int64_t begin, int64_t end) {
    Channels squares(extent.channels), norms(extent.channels);
    for (int64_t i = begin; i < end; ++i) {
      const int64_t first = i / extent.inner * extent.channels * extent.inner + i % extent.inner;
      const auto pixel = [&](const void* tensor) {
        char* data = static_cast<char*>(const_cast<void*>(tensor));
        return ChannelVector{data + first * element_bytes, extent.inner, args.dtype};
      };
      const ChannelVector x = pixel(args.x);
      for (int64_t c = 0; c < extent.channels; ++c) squares[c] = x.get(c) * x.get(c);
      bool extreme = false;
      for (int64_t c = 0; c < extent.channels; ++c) {
        const double n = norms[c] = p.bias + p.alpha * window_sum(squares, c, p.before, p.after);
        extreme |= element_bytes == 8 ? is_extreme(n, in_double) : is_extreme(n, in_float);
      }
      if (extreme) mend(pixel, norms);
    }
  };
  parallel_for(context, extent.values_per_channel(), 16 * extent.channels, mend_range);
}

}  // namespace

void mend_lrn(const LrnArgs& args, Context& context) {
  for_extreme_pixels(args, context, [&](auto pixel, const Channels& norms) {
    const ChannelVector x = pixel(args.x), y = pixel(args.y);
    for (int64_t c = 0; c < args.extent.channels; ++c) {
      y.set(c, x.get(c) * std::pow(norms[c], -args.parameters.beta));
    }
  });
}

void mend_lrn_grad(const LrnGradArgs& args, Context& context) {
  const LrnParameters& p = args.parameters;
  for_extreme_pixels(args, context, [&](auto pixel, const Channels& norms) {
    const ChannelVector x = pixel(args.x), dy = pixel(args.dy), dx = pixel(args.dx);
    Channels directs(norms.size()), terms(norms.size());
    for (int64_t c = 0; c < args.extent.channels; ++c) {
      directs[c] = dy.get(c) * std::pow(norms[c], -p.beta);
      terms[c] = (args.y ? dy.get(c) * pixel(args.y).get(c) : directs[c] * x.get(c)) / norms[c];
    }
    for (int64_t c = 0; c < args.extent.channels; ++c) {
      const double spread = window_sum(terms, c, p.after, p.before);
      dx.set(c, directs[c] - 2 * p.alpha * p.beta * x.get(c) * spread);
    }
  });
}

}  // namespace lrn_bn::cpu
