// Layer and RMS norm. Each direction reads its tensors once, and backward takes the statistics
// again from registers. A block goes from tile to tile, and keeps its sums for the parameters'
// gradients.
#include "core/pixel.h"
#include "cuda/activation.cuh"
#include "cuda/fetched.cuh"
#include "cuda/pixel_team.cuh"
#include "cuda/reduce.cuh"

namespace lrn_bn::cuda {
namespace {

constexpr int64_t kMostSummedTiles = 256;  // bounds the rounding error of a float sum

// Shared memory starts with room for sums, and then has the parameters of a chunk.
constexpr size_t kSumBytes = 16 * 1024, kMostParameterBytes = 24 * 1024;

// How a kernel holds a pixel.
enum class Holding { kPacks, kSingly, kChunks };

template <class T, Holding kHolding, bool kGrad>
struct Shape {
  using F = Compute<T>;
  static constexpr bool kWhole = kHolding != Holding::kChunks;
  static constexpr int N = kHolding == Holding::kPacks ? kPackSize<T> : 1;
  // Three packs of 16-bit values leave no thread idle on 96 channels and their doubles. Without
  // packs, the more a thread holds, the more of each sector its block uses.
  static constexpr int kHeld = (kGrad && N == 1 ? 64 : 96) / sizeof(F);
  // On a multiprocessor.
  static constexpr int kBlocks = !kWhole || sizeof(T) == 8 ? 1 : kGrad ? 2 : N > 1 ? 4 : 3;
  // Of a member's parameters. It is odd, so that neighbours' loads meet in no bank.
  static constexpr int kPitch = kHeld / 2 + 1;

  using Thread = Member<F, N, kHeld>;

  static TeamPlan plan(const Extent& extent) {
    return {extent, kHeld, kMostParameterBytes / (2 * sizeof(F))};
  }
};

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
template <class X, class S, class F = Compute<X>>
class Share {
  static constexpr bool kWhole = S::kWhole;
  static constexpr int N = S::N, kHeld = S::kHeld, kPitch = S::kPitch;

 public:
  struct Parameters {
    F scale, offset;
  };

  LRN_BN_DEVICE Share(const Call<F>& call, const X* x) : member(call.plan), call_(call), x_(x) {
    if (kWhole) stage_parameters(0);
  }

  LRN_BN_DEVICE int64_t chunks() const { return kWhole ? 1 : call_.plan.chunks; }

  // Starts the loads of a pixel that is held whole.
  LRN_BN_DEVICE void go_to(int64_t tile) {
    member.go_to(tile);
    if (kWhole) load_chunk(0);
  }

  LRN_BN_DEVICE void take_statistics() {
    const bool centers = call_.formula.centers;
    const F first = centers && member.has_pixel ? widen(x_[member.first]) : 0;
    unit_ = 1;
#pragma unroll 1
    for (int tries = 0;; ++tries) {
      F rough[1] = {}, sums[2] = {};
      shift_ = first * unit_;
      if (centers) sum_around_shift(rough);
      shift_ = fma(rough[0], call_.formula.share, shift_);
      sum_around_shift(sums);
      terms = call_.formula.terms(shift_, centers ? sums[0] : 0, sums[1], unit_,
                                  [](F value) { return std::sqrt(value); });
      const bool is_unfit = tries == 0 && member.has_pixel && terms.better_unit != 1;
      if (!(member.bits < kWarp ? __any_sync(kWholeWarp, is_unfit) : __syncthreads_or(is_unfit)))
        return;
      unit_ = terms.better_unit;
    }
  }

  // For a pass that needs the parameters.
  LRN_BN_DEVICE void go_to_chunk(int64_t chunk) {
    if (kWhole) return;
    stage_parameters(chunk);
    load_chunk(chunk);
  }

  LRN_BN_DEVICE F normalized(int i) const { return fma(shifted(i), terms.gain, terms.bias); }
  LRN_BN_DEVICE F inverse_divisor() const { return terms.gain * unit_; }

  LRN_BN_DEVICE Parameters parameters(int i) const {
    const Pack<F, 4> both = staged()[member.number * kPitch + i / 2];
    return {both[i % 2 * 2], both[i % 2 * 2 + 1]};
  }

  typename S::Thread member;
  typename PixelFormula<F>::template Terms<F> terms;

 private:
  LRN_BN_DEVICE F shifted(int i) const { return fma(widen(packs_[i / N][i % N]), unit_, -shift_); }

  LRN_BN_DEVICE void load_chunk(int64_t chunk) {
    member.go_to_chunk(chunk);
    member.load(x_, packs_);
  }

  // The values, and in a second sum their squares.
  template <int kSums>
  LRN_BN_DEVICE void sum_around_shift(F (&sums)[kSums]) {
#pragma unroll 1
    for (int64_t chunk = 0; chunk < chunks(); ++chunk) {
      if (!kWhole) load_chunk(chunk);
      member.for_each_value([&](int i) {
        sums[0] += shifted(i);
        if constexpr (kSums == 2) sums[1] = fma(shifted(i), shifted(i), sums[1]);
      });
    }
    sum_across(member.bits, sums);
  }

  // Those of two values at a time, member after member.
  LRN_BN_DEVICE Pack<F, 4>* staged() const { return shared_memory<Pack<F, 4>>(kSumBytes); }

  LRN_BN_DEVICE void stage_parameters(int64_t chunk) const {
    const int shift = call_.plan.team_shift;
    __syncthreads();
#pragma unroll 1
    for (int index = threadIdx.x; index < kHeld / 2 << shift; index += kBlock) {
      FetchedValue scales[2], offsets[2];
#pragma unroll
      for (int k = 0; k < 2; ++k) {
        const int within =
            member.channel(index & (call_.plan.team() - 1), (index >> shift) * 2 + k);
        const int64_t c =
            smaller((chunk * kHeld << shift) + within, call_.plan.extent.channels - 1);
        scales[k].fetch(call_.scale, c);
        offsets[k].fetch(call_.offset, c);
      }
      Pack<F, 4> both;
#pragma unroll
      for (int k = 0; k < 2; ++k) {
        both.fill(2 * k, static_cast<F>(scales[k].get_or(call_.scale, 1)));
        both.fill(2 * k + 1, static_cast<F>(offsets[k].get_or(call_.offset, 0)));
      }
      staged()[(index & (call_.plan.team() - 1)) * kPitch + (index >> shift)] = both;
    }
    __syncthreads();
  }

  const Call<F>& call_;
  const X* x_;
  Pack<X, N> packs_[S::Thread::kPacks];
  F unit_, shift_;
};

template <class X, class T, class S>
__global__ void __launch_bounds__(kBlock, S::kBlocks)
    pixel_output_kernel(Call<Compute<X>> call, const X* x, T* y) {
  using F = Compute<X>;
  constexpr int kRun = S::Thread::kRun;
  Share<X, S> share(call, x);
#pragma unroll 1
  for (int64_t tile = call.first_tile(); tile < call.end_tile(); ++tile) {
    share.go_to(tile);
    share.take_statistics();
#pragma unroll 1
    for (int64_t chunk = 0; chunk < share.chunks(); ++chunk) {
      share.go_to_chunk(chunk);
      typename S::Thread::template Writer<T> writer(share.member, y);
      share.member.for_each_run([&](int run) {
        F z[kRun];
#pragma unroll
        for (int k = 0; k < kRun; ++k) {
          const auto [scale, offset] = share.parameters(run + k);
          z[k] = fma(share.normalized(run + k), scale, offset);
        }
        call.activator.apply(z);
        writer.store(run, z);
      });
    }
  }
}

// Adds the block's sums for a chunk's channels to its terms, and clears them.
template <class F, int N, int kHeld>
LRN_BN_DEVICE void hand_in(const TeamPlan& plan, const Member<F, N, kHeld>& member, int64_t chunk,
                           SumPair<F> (&sums)[kHeld], bool is_first, double* terms) {
  constexpr int kAtOnce = kSumBytes / (kBlock * sizeof(SumPair<F>));
  const int64_t channels = plan.extent.channels;
  double* const for_scale = terms + blockIdx.x * channels;
  double* const for_offset = for_scale + gridDim.x * channels;
  SumPair<F>* const shared = shared_memory<SumPair<F>>();
#pragma unroll
  for (int first = 0; first < kHeld; first += kAtOnce) {
#pragma unroll
    for (int k = 0; k < kAtOnce; ++k) {
      shared[((member.team * kAtOnce + k) << plan.team_shift) + member.number] = sums[first + k];
      sums[first + k] = {0, 0};
    }
    __syncthreads();
    const int outputs = kAtOnce << plan.team_shift;
#pragma unroll 1
    for (int index = threadIdx.x; index < outputs; index += kBlock) {
      const int within =
          member.channel(index & (plan.team() - 1), first + (index >> plan.team_shift));
      const int64_t c = (chunk * kHeld << plan.team_shift) + within;
      if (c >= channels) continue;
      Accumulator<F> all;
      for (int team = 0; team < plan.teams(); ++team) all.add(shared[team * outputs + index]);
      const Sums total = all.template total<double>();
      for_scale[c] = (is_first ? 0 : for_scale[c]) + total.first;
      for_offset[c] = (is_first ? 0 : for_offset[c]) + total.second;
    }
    __syncthreads();
  }
}

template <class X, class T, class S>
__global__ void __launch_bounds__(kBlock, S::kBlocks)
    pixel_grad_kernel(Call<Compute<X>> call, const X* x, const T* dy, X* dx, double* terms) {
  using F = Compute<X>;
  constexpr int kRun = S::Thread::kRun;
  Share<X, S> share(call, x);
  constexpr bool kWhole = S::kWhole;
  constexpr int N = S::N, kHeld = S::kHeld;
  const auto& member = share.member;
  SumPair<F> of_parameters[kHeld] = {};
#pragma unroll 1
  for (int64_t tile = call.first_tile(); tile < call.end_tile(); ++tile) {
    Pack<T, N> packs[S::Thread::kPacks];
    share.go_to(tile);
    if (kWhole) member.load(dy, packs);
    share.take_statistics();
    F g[kHeld], of_pixel[2] = {};
    // Works out g = dz * scale, and takes the sums if `sums`.
    const auto take_back = [&](int64_t chunk, bool sums) {
      share.go_to_chunk(chunk);
      if (!kWhole) member.load(dy, packs);
#pragma unroll
      for (int i = 0; i < kHeld; ++i) g[i] = widen(packs[i / N][i % N]);
      member.for_each_run([&](int run) {
        // More of an activation's terms would not fit the registers.
        constexpr int kSome = sizeof(X) < sizeof(T) ? 2 : smaller(kRun, 4);
#pragma unroll
        for (int first = run; first < run + kRun; first += kSome) {
          F dz[kSome], z[kSome];
#pragma unroll
          for (int k = 0; k < kSome; ++k) {
            const auto [scale, offset] = share.parameters(first + k);
            dz[k] = g[first + k];
            z[k] = fma(share.normalized(first + k), scale, offset);
          }
          call.activator.take_back(dz, z);
#pragma unroll
          for (int k = 0; k < kSome; ++k) {
            const int i = first + k;
            g[i] = dz[k] * share.parameters(i).scale;
            if (!sums || !member.has(i)) continue;
            of_parameters[i].first = fma(dz[k], share.normalized(i), of_parameters[i].first);
            of_parameters[i].second += dz[k];
            of_pixel[0] += g[i];
            of_pixel[1] = fma(g[i], share.normalized(i), of_pixel[1]);
          }
        }
      });
    };
#pragma unroll 1
    for (int64_t chunk = 0; chunk < share.chunks(); ++chunk) {
      take_back(chunk, true);
      if (!kWhole)
        hand_in(call.plan, member, chunk, of_parameters, tile == call.first_tile(), terms);
    }
    sum_across(member.bits, of_pixel);
    const F mean = call.formula.centers ? of_pixel[0] * call.formula.share : 0;
    const F tilt = -of_pixel[1] * share.terms.tilt_share;
#pragma unroll 1
    for (int64_t chunk = 0; chunk < share.chunks(); ++chunk) {
      if (!kWhole) take_back(chunk, false);
      typename S::Thread::template Writer<X> writer(member, dx);
      member.for_each_run([&](int run) {
        F values[kRun];
#pragma unroll
        for (int k = 0; k < kRun; ++k) {
          values[k] =
              fma(share.normalized(run + k), tilt, g[run + k] - mean) * share.inverse_divisor();
        }
        writer.store(run, values);
      });
    }
  }
  if (kWhole) hand_in(call.plan, member, 0, of_parameters, true, terms);
}

template <class S, class F = typename S::F>
Call<F> call_for(const PixelNorm& norm) {
  const TeamPlan plan = S::plan(norm.extent);
  const int64_t wave = S::kBlocks * multiprocessors();
  const int64_t waves = ceil_div(plan.tiles, wave * kMostSummedTiles);
  return {plan,
          PixelFormula<F>(norm),
          {norm.activation, static_cast<F>(norm.negative_slope)},
          norm.scale,
          norm.offset,
          kSumBytes + plan.team() * S::kPitch * sizeof(Pack<F, 4>),
          ceil_div(plan.tiles, waves * wave)};
}

// Calls body(X{}, T{}, a Shape, call).
template <bool kGrad, class Body, class... Pointers>
void with_call(const PixelNorm& norm, Body body, Pointers... tensors) {
  with_float_types(norm.dtype, norm.widens, [&](auto of_x, auto element) {
    using T = decltype(element);
    const auto run = [&](auto shape) {
      body(of_x, element, shape, call_for<decltype(shape)>(norm));
    };
    const Shape<T, Holding::kPacks, kGrad> packs;
    const Shape<T, Holding::kSingly, kGrad> singly;
    const bool has_packs = norm.extent.inner == 1 && norm.extent.channels % kPackSize<T> == 0 &&
                           is_aligned(norm.x) && (is_aligned(tensors) && ...);
    if (has_packs && packs.plan(norm.extent).chunks == 1) return run(packs);
    if (singly.plan(norm.extent).chunks == 1) return run(singly);
    run(Shape<T, Holding::kChunks, kGrad>{});
  });
}

}  // namespace
}  // namespace lrn_bn::cuda

namespace lrn_bn::entries {

using namespace cuda;

void pixel_norm(const PixelNormArgs& args, Context& context) {
  const auto run = [&](auto of_x, auto element, auto shape, const auto& call) {
    using X = decltype(of_x);
    using T = decltype(element);
    launch(pixel_output_kernel<X, T, decltype(shape)>, {call.blocks(), kBlock, call.shared_bytes},
           context, call, static_cast<const X*>(args.norm.x), static_cast<T*>(args.y));
  };
  with_call<false>(args.norm, run, args.y);
}

void pixel_norm_grad(const PixelNormGradArgs& args, Context& context) {
  const auto run = [&](auto of_x, auto element, auto shape, const auto& call) {
    using X = decltype(of_x);
    using T = decltype(element);
    const int64_t blocks = call.blocks();
    const int64_t channels = args.norm.extent.channels, count = blocks * channels;
    double* const terms = scratch<double>(context, 2 * count);
    launch(pixel_grad_kernel<X, T, decltype(shape)>, {blocks, kBlock, call.shared_bytes}, context,
           call, static_cast<const X*>(args.norm.x), static_cast<const T*>(args.dy),
           static_cast<X*>(args.dx), terms);
    parameter_grads(
        {count, {{terms, args.scale_grad, channels}, {terms + count, args.offset_grad, channels}}},
        context);
  };
  with_call<true>(args.norm, run, args.dy, args.dx);
}

}  // namespace lrn_bn::entries
