// GRN: a pass that takes each channel's sums, a block for each sample, and group norm's last pass.
#include "core/response.h"
#include "cuda/group_steps.cuh"
#include "cuda/sweep.cuh"

namespace lrn_bn::cuda {
namespace {

struct WholeBlock {
  static constexpr int64_t kSize = kBlock;

  LRN_BN_DEVICE double sum(double value) const {
    double* const of_warps = shared_memory<double>();
    value = Warp{}.sum(value);
    if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = value;
    __syncthreads();
    double total = 0;
    for (int warp = 0; warp < kBlock / kWarp; ++warp) total += of_warps[warp];
    __syncthreads();
    return total;
  }
};

// Sums marks and x^2, and with a second input also dy and dy * x, in the place of the slopes'
// terms. The marks tell zeros from underflow: they come to 0 if every x is 0, and to infinity if
// some dy * x is not.
template <class T, int kInputs>
struct SumsPass {
  using F = Compute<T>;
  using Coefficients = F;  // it needs none
  static constexpr bool kHasSamples = true;
  static constexpr bool kReadsSums = false;
  static constexpr int kInFlight = 4;

  struct Source {
    LRN_BN_DEVICE F fetch(int64_t, bool) const { return 0; }
    LRN_BN_DEVICE F finish(F, int64_t, const Sums&, bool) const { return 0; }
  };

  Inputs<T, kInputs> inputs;  // x, dy

  LRN_BN_DEVICE Source source(int64_t) const { return {}; }

  template <class Lanes>
  LRN_BN_DEVICE void visit(const Spot& spot, const Pack<T> (&packs)[kInputs], const Lanes&,
                           ThreadSums<T>& sums) const {
    F x[kPackSize<T>], dy[kPackSize<T>];
#pragma unroll
    for (int lane = 0; lane < kPackSize<T>; ++lane) {
      x[lane] = lane_of_x(packs[0], lane);
      dy[lane] = kInputs == 1 ? 0 : widen(packs[kInputs - 1][lane]);
    }
    zero_outside<T>(spot, x);
    zero_outside<T>(spot, dy);
#pragma unroll
    for (int lane = 0; lane < kPackSize<T>; ++lane) {
      sums.of_lane[lane].first += x[lane] == 0 ? 0 : dy[lane] == 0 ? F{1} : F{INFINITY};
      sums.of_lane[lane].second = fma(x[lane], x[lane], sums.of_lane[lane].second);
      if constexpr (kInputs == 1) continue;
      sums.of_slopes[lane].first += dy[lane];
      sums.of_slopes[lane].second = fma(dy[lane], x[lane], sums.of_slopes[lane].second);
    }
  }
};

template <class T>
struct LengthsPass : SumsPass<T, 1> {
  static constexpr Summing kSumming = Summing::kPlain;
};

template <class T>
struct ProductsPass : SumsPass<T, 2> {
  static constexpr Summing kSumming = Summing::kWithSlopes;
  static constexpr bool sums_slopes = true;
};

// From the sums to the table. Within a sample, a thread keeps to the channels that it starts on.
template <class T>
struct Step {
  using F = Compute<T>;
  using X = ElementOfX<T>;
  using Team = WholeBlock;
  static constexpr double kUnfit = -1;  // for a length, where a sum has left float's range
  static constexpr bool kMayBeUnfit = !std::is_same_v<T, double> && !std::is_same_v<T, Float16>;

  ResponseNormGradArgs args;  // in forward, only the norm
  int64_t walked_channels;
  double* lengths;
  TableRow<F>* table;

  LRN_BN_DEVICE void channel(int set, int64_t sample, int64_t channel, const Sums& sums) const {
    const int64_t at = sample * walked_channels + channel;
    if (set == 0) {
      const bool fits = sums.second >= kLeastSquares && sums.second <= kMostSquares;
      lengths[at] = kMayBeUnfit && sums.first != 0 && !fits ? kUnfit : root(sums.second);
      if (args.dy != nullptr) args.scale_terms[at] = sums.first;  // the marks, for now
    } else {
      const bool has_products = !is_finite(args.scale_terms[at]);
      if (kMayBeUnfit && has_products && !products_fit(sums.second)) lengths[at] = kUnfit;
      args.offset_terms[at] = sums.first;
      args.scale_terms[at] = sums.second;  // p, for now
    }
  }

  LRN_BN_DEVICE void group(int64_t sample) const {
    const int64_t size = args.norm.groups.size, first = sample * size;
    if constexpr (kMayBeUnfit) sum_unfit_channels_in_double(sample);
    const double* const length = lengths + first;
    const Response response{
        inverse<F>(mean_of([&](int64_t c) { return length[c]; }) + args.norm.epsilon)};
    const auto scale = [&](int64_t c) { return args.norm.scale.get_or(c, 1); };
    if (args.dy == nullptr) {
      for (int64_t c = threadIdx.x; c < size; c += kBlock) {
        table[first + c] = {{0, static_cast<F>(response.gain(scale(c), length[c])),
                             static_cast<F>(args.norm.offset.get_or(c, 0))}};
      }
      return;
    }
    double* const p = args.scale_terms + first;
    const double mean =
        mean_of([&](int64_t c) { return scale(c) * p[c] * response.ratio(length[c]); });
    for (int64_t c = threadIdx.x; c < size; c += kBlock) {
      const double h = response.length_gradient(scale(c), p[c], mean);
      table[first + c] = row_for_dx(response.gain(scale(c), length[c]), h, length[c]);
      p[c] *= response.ratio(length[c]);
    }
  }

  static LRN_BN_DEVICE double root(double squares) {
    return squares == 0 || !is_finite(squares) ? squares : squares * inverse_root<F>(squares);
  }

  // The lift keeps h / g within float's range.
  static LRN_BN_DEVICE TableRow<F> row_for_dx(double gain, double h, double length) {
    const double slope = length == 0 ? 0 : -h * inverse<F>(length), size = fabs(slope);
    F lift = 1;
    if (kMayBeUnfit && size != 0 && size < 0x1p-100) lift = smaller(0x1p-100 / size, 0x1p120);
    if (kMayBeUnfit && size > 0x1p100) lift = larger(0x1p100 / size, 0x1p-120);
    return {{}, 0, {0, static_cast<F>(slope * lift)}, static_cast<F>(gain * lift), 1 / lift};
  }

  template <class Term>
  LRN_BN_DEVICE double mean_of(Term term) const {
    const int64_t size = args.norm.groups.size;
    double sum = 0;
    for (int64_t c = threadIdx.x; c < size; c += kBlock) sum += term(c);
    return Team{}.sum(sum) * inverse<F>(static_cast<double>(size));
  }

  // A warp takes each such channel of its threads in turn.
  LRN_BN_DEVICE void sum_unfit_channels_in_double(int64_t sample) const {
    const int64_t size = args.norm.groups.size, first = sample * size, lane = Warp{}.first();
    for (int64_t base = threadIdx.x - lane; base < size; base += kBlock) {
      const int64_t own = first + base + lane;
      unsigned unfit = __ballot_sync(kWholeWarp, base + lane < size && lengths[own] == kUnfit);
      for (int k = 0; unfit != 0; ++k, unfit >>= 1) {
        if ((unfit & 1) == 0) continue;
        const auto [squares, p] = sums_in_double(sample, base + k);
        if (lane != k) continue;
        lengths[own] = root(squares);
        if (args.dy != nullptr) args.scale_terms[own] = p;
      }
    }
  }

  // Of x^2 and of dy * x.
  LRN_BN_DEVICE Sums sums_in_double(int64_t sample, int64_t channel) const {
    const Extent& extent = args.norm.groups.sample;
    const X* const x = static_cast<const X*>(args.norm.x);
    const T* const dy = static_cast<const T*>(args.dy);
    double squares = 0, p = 0;
    for (int64_t i = Warp{}.first(); i < extent.values_per_channel(); i += kWarp) {
      const int64_t outer = sample * extent.outer + i / extent.inner;
      const int64_t at = (outer * extent.channels + channel) * extent.inner + i % extent.inner;
      const double value = widen(x[at]);
      squares += value * value;
      if (dy != nullptr) p += widen(dy[at]) * value;
    }
    return {Warp{}.sum(squares), Warp{}.sum(p)};
  }
};

template <class T, template <class> class Pass>
void fill_table(const ResponseNormGradArgs& args, const Tabled<T>& tabled, const Pass<T>& pass,
                Context& context) {
  const auto none = no_partials<Compute<T>>(tabled.sample.channels);
  const auto partials = sweep(tabled.sample, pass, Sweep::kSumming, none, context, tabled.samples);
  const Groups& groups = args.norm.groups;
  const Step<T> step{args, tabled.sample.channels, scratch<double>(context, groups.all_channels()),
                     tabled.table};
  for_groups(tabled, partials, args.dy ? 2 : 1, groups.size, step, context);
}

template <class T>
void forward(const ResponseNormArgs& args, Context& context) {
  const void* const x = args.norm.x;
  const Tabled<T> tabled = tabled_for<T>(args.norm.groups, context);
  fill_table({args.norm}, tabled, LengthsPass<T>{{tabled.inputs(x)}}, context);
  write_output(tabled, {Activation::kNone, x, nullptr, args.y}, context);
}

template <class T>
void backward(const ResponseNormGradArgs& args, Context& context) {
  const void* const x = args.norm.x;
  const Tabled<T> tabled = tabled_for<T>(args.norm.groups, context);
  fill_table(args, tabled, ProductsPass<T>{{tabled.inputs(x, args.dy)}}, context);
  write_corrected_dx(tabled, {Activation::kNone, args.dy, x, nullptr, nullptr, nullptr, args.dx},
                     context);
}

}  // namespace
}  // namespace lrn_bn::cuda

namespace lrn_bn::entries {

void response_norm(const ResponseNormArgs& args, Context& context) {
  cuda::with_element_of(args.norm,
                        [&](auto element) { cuda::forward<decltype(element)>(args, context); });
}

void response_norm_grad(const ResponseNormGradArgs& args, Context& context) {
  cuda::with_element_of(args.norm,
                        [&](auto element) { cuda::backward<decltype(element)>(args, context); });
}

}  // namespace lrn_bn::entries
