// Layer and RMS norm. Each direction reads its tensors once, and backward takes the statistics
// again from registers. A block goes from tile to tile, and keeps its sums for the parameters'
// gradients.
#include "core/pixel.h"
#include "cuda/activation.cuh"
#include "cuda/fetched.cuh"
#include "cuda/pixel_team.cuh"

namespace lrn_bn::cuda {
namespace {

constexpr int kBlocksPerMultiprocessor = 2;
constexpr int64_t kMostSummedTiles = 256;  // bounds the rounding error of a float sum

// The values of each tensor that a thread holds. Backward has two tensors, and two sums for each.
template <class F>
constexpr int kHeldForwards = 64 / sizeof(F);
template <class F>
constexpr int kHeldBackwards = 32 / sizeof(F);

template <class F>
struct Call {
  TeamPlan plan;
  PixelFormula<F> formula;
  Activator<F> activator;
  ChannelVector scale, offset;
  size_t shared_bytes;
  // A block's tiles are neighbours. In channels first they share sectors, which L1 then serves.
  int64_t tiles_in_block;

  int64_t blocks() const { return ceil_div(plan.tiles, tiles_in_block); }
  LRN_BN_DEVICE int64_t first_tile() const { return blockIdx.x * tiles_in_block; }
  LRN_BN_DEVICE int64_t end_tile() const {
    return smaller(first_tile() + tiles_in_block, plan.tiles);
  }
};

// A thread's share of one pixel of x, and of the parameters.
template <class X, int N, int kHeld, class F = Compute<X>>
class Share {
 public:
  static constexpr int kPacks = kHeld / N;

  LRN_BN_DEVICE Share(const Call<F>& call, const X* x) : member(call.plan), call_(call), x_(x) {
    if (is_whole()) stage_parameters(0);
  }

  LRN_BN_DEVICE bool is_whole() const { return call_.plan.chunks == 1; }

  // Starts the loads of a pixel that is held whole.
  LRN_BN_DEVICE void go_to(int64_t tile) {
    member.go_to(tile);
    member.go_to_chunk(0);
    if (is_whole()) member.load(x_, packs_);
  }

  LRN_BN_DEVICE void take_statistics() {
    const F first = call_.formula.centers ? widen(x_[member.first]) : 0;
    unit_ = 1;
#pragma unroll 1
    for (int tries = 0;; ++tries) {
      F sum = 0, squares = 0;
      shift_ = first * unit_;
#pragma unroll 1
      for (bool finds_mean = call_.formula.centers;; finds_mean = false) {
        sum_around_shift(sum, squares);
        if (!finds_mean) break;
        shift_ = fma(sum, call_.formula.share, shift_);
      }
      terms = call_.formula.terms(shift_, call_.formula.centers ? sum : 0, squares, unit_);
      const bool is_unfit = tries == 0 && member.has_pixel && terms.better_unit != 1;
      if (!(member.bits < kWarp ? __any_sync(kWholeWarp, is_unfit) : __syncthreads_or(is_unfit)))
        return;
      unit_ = terms.better_unit;
    }
  }

  // For a pass that needs the parameters.
  LRN_BN_DEVICE void go_to_chunk(int64_t chunk) {
    if (is_whole()) return;
    stage_parameters(chunk);
    load_chunk(chunk);
  }

  LRN_BN_DEVICE F normalized(int i) const { return fma(shifted(i), terms.gain, terms.bias); }
  LRN_BN_DEVICE F scale(int i) const { return parameters()[slot(i)]; }
  LRN_BN_DEVICE F before_activation(int i) const {
    return fma(normalized(i), scale(i), parameters()[slot(kHeld + i)]);
  }
  LRN_BN_DEVICE F inverse_divisor() const { return terms.gain * unit_; }

  Member<F, N, kHeld> member;
  typename PixelFormula<F>::Terms terms;

 private:
  LRN_BN_DEVICE F shifted(int i) const { return fma(widen(packs_[i / N][i % N]), unit_, -shift_); }

  LRN_BN_DEVICE void load_chunk(int64_t chunk) {
    member.go_to_chunk(chunk);
    member.load(x_, packs_);
  }

  LRN_BN_DEVICE void sum_around_shift(F& sum, F& squares) {
    sum = squares = 0;
#pragma unroll 1
    for (int64_t chunk = 0; chunk < call_.plan.chunks; ++chunk) {
      if (!is_whole()) load_chunk(chunk);
#pragma unroll
      for (int i = 0; i < kHeld; ++i) {
        const F value = member.has(i) ? shifted(i) : 0;
        sum += value;
        squares = fma(value, value, squares);
      }
    }
    sum_across(member.bits, sum, squares);
  }

  // They lie by member, so that no two of a warp's loads meet in a bank.
  LRN_BN_DEVICE F* parameters() const { return shared_memory<F>(kSumAcrossBytes<F>); }
  LRN_BN_DEVICE int slot(int i) const { return (i << call_.plan.team_shift) + member.number; }

  LRN_BN_DEVICE void stage_parameters(int64_t chunk) const {
    const int shift = call_.plan.team_shift, size = kHeld << shift;
    __syncthreads();
#pragma unroll 1
    for (int index = threadIdx.x; index < size; index += kBlock) {
      const int pack = index / N, i = (pack >> shift) * N + index % N;
      const int at = (i << shift) + (pack & (call_.plan.team() - 1));
      const int64_t c = chunk * size + index;
      const bool exists = c < call_.plan.extent.channels;
      FetchedValue scale, offset;
      scale.fetch(call_.scale, exists ? c : 0);
      offset.fetch(call_.offset, exists ? c : 0);
      parameters()[at] = exists ? static_cast<F>(scale.get_or(call_.scale, 1)) : 0;
      parameters()[size + at] = exists ? static_cast<F>(offset.get_or(call_.offset, 0)) : 0;
    }
    __syncthreads();
  }

  const Call<F>& call_;
  const X* x_;
  Pack<X, N> packs_[kPacks];
  F unit_, shift_;
};

template <class X, class T, int N>
__global__ void __launch_bounds__(kBlock, kBlocksPerMultiprocessor)
    pixel_output_kernel(Call<Compute<X>> call, const X* x, T* y) {
  using F = Compute<X>;
  constexpr int kHeld = kHeldForwards<F>;
  Share<X, N, kHeld> share(call, x);
#pragma unroll 1
  for (int64_t tile = call.first_tile(); tile < call.end_tile(); ++tile) {
    share.go_to(tile);
    share.take_statistics();
#pragma unroll 1
    for (int64_t chunk = 0; chunk < call.plan.chunks; ++chunk) {
      share.go_to_chunk(chunk);
      F z[kHeld];
#pragma unroll
      for (int i = 0; i < kHeld; ++i) z[i] = share.before_activation(i);
      call.activator.apply(z);
      share.member.store(y, z);
    }
  }
}

// Adds the block's sums for the present chunk's channels to its terms, and clears them.
template <class F, int N, int kHeld>
LRN_BN_DEVICE void hand_in(const Member<F, N, kHeld>& member, F (&of_scale)[kHeld],
                           F (&of_offset)[kHeld], int64_t channels, bool is_first, double* terms) {
  double* const own = terms + blockIdx.x * channels;
  double* const for_offset = own + gridDim.x * channels;
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    sum_across((kBlock - 1) & ~member.bits, of_scale[i], of_offset[i]);
    if (const int64_t c = member.channel(i); member.is_in_first_team() && c < channels) {
      own[c] = (is_first ? 0 : own[c]) + of_scale[i];
      for_offset[c] = (is_first ? 0 : for_offset[c]) + of_offset[i];
    }
    of_scale[i] = of_offset[i] = 0;
  }
}

template <class X, class T, int N>
__global__ void __launch_bounds__(kBlock, kBlocksPerMultiprocessor)
    pixel_grad_kernel(Call<Compute<X>> call, const X* x, const T* dy, X* dx, double* terms) {
  using F = Compute<X>;
  constexpr int kAtOnce = 4;  // more of an activation's terms would not fit the registers
  constexpr int kHeld = kHeldBackwards<F>;
  Share<X, N, kHeld> share(call, x);
  const Member<F, N, kHeld>& member = share.member;
  F of_scale[kHeld] = {}, of_offset[kHeld] = {};
#pragma unroll 1
  for (int64_t tile = call.first_tile(); tile < call.end_tile(); ++tile) {
    Pack<T, N> packs[kHeld / N];
    share.go_to(tile);
    member.load(dy, packs);
    share.take_statistics();
    F dz[kHeld], mean = 0, tilt = 0;
    // The first round of the chunks takes the sums, and the second writes dx.
#pragma unroll 1
    for (int64_t round = 0; round < (share.is_whole() ? 1 : 2 * call.plan.chunks); ++round) {
      const bool sums = round < call.plan.chunks;
      share.go_to_chunk(sums ? round : round - call.plan.chunks);
      if (!share.is_whole()) member.load(dy, packs);
#pragma unroll
      for (int first = 0; first < kHeld; first += kAtOnce) {
        F some[kAtOnce], z[kAtOnce];
#pragma unroll
        for (int k = 0; k < kAtOnce; ++k) {
          some[k] = widen(packs[(first + k) / N][(first + k) % N]);
          z[k] = share.before_activation(first + k);
        }
        call.activator.take_back(some, z);
#pragma unroll
        for (int k = 0; k < kAtOnce; ++k) dz[first + k] = member.has(first + k) ? some[k] : 0;
      }
      if (sums) {
#pragma unroll
        for (int i = 0; i < kHeld; ++i) {
          const F product = member.has(i) ? dz[i] * share.normalized(i) : 0;
          of_scale[i] += product;
          of_offset[i] += dz[i];
          mean = fma(dz[i], share.scale(i), mean);
          tilt = fma(product, share.scale(i), tilt);
        }
      }
      if (round == call.plan.chunks - 1) {
        sum_across(member.bits, mean, tilt);
        mean = call.formula.centers ? mean * call.formula.share : 0;
        tilt *= -share.terms.tilt_share;
      }
      if (share.is_whole() || !sums) {
#pragma unroll
        for (int i = 0; i < kHeld; ++i) {
          const F centered = dz[i] * share.scale(i) - mean;
          dz[i] = fma(share.normalized(i), tilt, centered) * share.inverse_divisor();
        }
        member.store(dx, dz);
      }
      if (sums && (!share.is_whole() || tile + 1 == call.end_tile())) {
        const bool is_first = share.is_whole() || tile == call.first_tile();
        hand_in(member, of_scale, of_offset, call.plan.extent.channels, is_first, terms);
      }
    }
  }
}

// Calls body(X{}, T{}, the pack size, call).
template <class Body, class... Pointers>
void with_call(const PixelNorm& norm, bool is_backward, Body body, Pointers... tensors) {
  with_float_types(norm.dtype, norm.widens, [&](auto of_x, auto element) {
    using T = decltype(element);
    using F = Compute<T>;
    const int held = is_backward ? kHeldBackwards<F> : kHeldForwards<F>;
    const TeamPlan plan(norm.extent, held, kPackSize<T>, norm.x, tensors...);
    const int64_t wave = kBlocksPerMultiprocessor * multiprocessors();
    const int64_t waves = ceil_div(plan.tiles, wave * kMostSummedTiles);
    const Call<F> call = {plan,
                          PixelFormula<F>(norm),
                          {norm.activation, static_cast<F>(norm.negative_slope)},
                          norm.scale,
                          norm.offset,
                          kSumAcrossBytes<F> + 2 * held * plan.team() * sizeof(F),
                          ceil_div(plan.tiles, waves * wave)};
    if (norm.extent.inner > 1) return body(of_x, element, std::integral_constant<int, 1>{}, call);
    body(of_x, element, std::integral_constant<int, kPackSize<T>>{}, call);
  });
}

}  // namespace
}  // namespace lrn_bn::cuda

namespace lrn_bn::entries {

using namespace cuda;

void pixel_norm(const PixelNormArgs& args, Context& context) {
  const auto run = [&](auto of_x, auto element, auto pack, const auto& call) {
    using X = decltype(of_x);
    using T = decltype(element);
    launch(pixel_output_kernel<X, T, decltype(pack)::value>,
           {call.blocks(), kBlock, call.shared_bytes}, context, call,
           static_cast<const X*>(args.norm.x), static_cast<T*>(args.y));
  };
  with_call(args.norm, false, run, args.y);
}

void pixel_norm_grad(const PixelNormGradArgs& args, Context& context) {
  const auto run = [&](auto of_x, auto element, auto pack, const auto& call) {
    using X = decltype(of_x);
    using T = decltype(element);
    const int64_t blocks = call.blocks();
    const int64_t channels = args.norm.extent.channels, count = blocks * channels;
    double* const terms = scratch<double>(context, 2 * count);
    launch(pixel_grad_kernel<X, T, decltype(pack)::value>, {blocks, kBlock, call.shared_bytes},
           context, call, static_cast<const X*>(args.norm.x), static_cast<const T*>(args.dy),
           static_cast<X*>(args.dx), terms);
    parameter_grads(
        {count, {{terms, args.scale_grad, channels}, {terms + count, args.offset_grad, channels}}},
        context);
  };
  with_call(args.norm, true, run, args.dy, args.dx);
}

}  // namespace lrn_bn::entries
