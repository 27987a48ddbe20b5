// How a block shares out whole pixels. A team of threads holds one pixel's channels in registers.
//
// In channels last a team's members are neighbours, and each takes packs of N channels. In channels
// first N is 1, and neighbours take neighbouring pixels. A pixel with more channels than a block
// can hold is taken in chunks, which each pass loads again.
#pragma once

#include "cuda/pack.cuh"

namespace lrn_bn::cuda {

struct TeamPlan {
  Extent extent;
  int team_shift;  // a team has 1 << team_shift members
  int64_t chunks;
  int64_t tiles;     // of as many pixels as a block has teams
  bool loads_packs;  // whether all of them are whole and aligned

  template <class... Pointers>
  TeamPlan(const Extent& extent, int held, int pack, Pointers... tensors)
      : extent(extent), team_shift(0) {
    while (team() < kBlock && team() * held < extent.channels) ++team_shift;
    chunks = ceil_div(extent.channels, team() * held);
    tiles = ceil_div(extent.values_per_channel(), kBlock / team());
    loads_packs = extent.channels % pack == 0 && (is_aligned(tensors) && ...);
  }

  LRN_BN_HOST_DEVICE int team() const { return 1 << team_shift; }
};

// Gives each thread the sum over those whose numbers differ from its own only in `bits`.
template <class F>
LRN_BN_DEVICE void sum_across(unsigned bits, F& first, F& second) {
#pragma unroll
  for (int flipped = 1; flipped < kWarp; flipped *= 2) {
    if ((bits & flipped) == 0) continue;
    first += __shfl_xor_sync(kWholeWarp, first, flipped);
    second += __shfl_xor_sync(kWholeWarp, second, flipped);
  }
  const unsigned warps = bits & ~(kWarp - 1u);
  if (warps == 0) return;
  F* const shared = shared_memory<F>();
  shared[threadIdx.x] = first;
  shared[kBlock + threadIdx.x] = second;
  __syncthreads();
  first = second = 0;
  unsigned other = 0;
#pragma unroll 1
  do {
    first += shared[(threadIdx.x & ~warps) | other];
    second += shared[kBlock + ((threadIdx.x & ~warps) | other)];
    other = (other - warps) & warps;  // the next number with no other bits
  } while (other != 0);
  __syncthreads();
}

template <class F>
constexpr size_t kSumAcrossBytes = 2 * kBlock * sizeof(F);

// A thread's place in its team, and in the tensor. It holds kHeld values of each tensor.
template <class F, int N, int kHeld>
class Member {
 public:
  LRN_BN_DEVICE explicit Member(const TeamPlan& plan) : plan_(plan) {
    const int teams = kBlock >> plan.team_shift;
    bits = N > 1 ? plan.team() - 1 : kBlock - teams;
    number = N > 1 ? threadIdx.x & bits : threadIdx.x / teams;
    team_ = N > 1 ? threadIdx.x >> plan.team_shift : threadIdx.x & ~bits;
  }

  LRN_BN_DEVICE bool is_in_first_team() const { return team_ == 0; }

  // Past the last pixel, a team has no channels.
  LRN_BN_DEVICE void go_to(int64_t tile) {
    const auto [outer, channels, inner] = plan_.extent;
    const int64_t pixel = tile * (kBlock >> plan_.team_shift) + team_;
    has_pixel = pixel < outer * inner;
    const int64_t planes = N > 1 ? pixel : pixel / inner;
    first = has_pixel ? pixel + planes * (channels - 1) * inner : 0;
  }

  LRN_BN_DEVICE void go_to_chunk(int64_t chunk) {
    first_channel_ = (chunk * kHeld << plan_.team_shift) + number * N;
    const int64_t left = has_pixel ? plan_.extent.channels - first_channel_ : 0;
    left_ = static_cast<int>(smaller<int64_t>(left, kHeld * kBlock));
  }

  LRN_BN_DEVICE int64_t channel(int i) const { return first_channel_ + step(i); }
  LRN_BN_DEVICE bool has(int i) const { return step(i) < left_; }

  // Every load is issued before any is used. What the thread does not have is 0.
  template <class T>
  LRN_BN_DEVICE void load(const T* data, Pack<T, N> (&packs)[kHeld / N]) const {
    data += first + first_channel_ * stride();
#pragma unroll
    for (int k = 0; k < kHeld / N; ++k) packs[k] = {};
    if (N == 1 || plan_.loads_packs) {
#pragma unroll
      for (int k = 0; k < kHeld / N; ++k) {
        if (has(k * N)) packs[k] = load_aligned<N>(data + step(k * N) * stride());
      }
    } else {
#pragma unroll
      for (int i = 0; i < kHeld; ++i) {
        if (has(i)) packs[i / N].fill(i % N, data[step(i)]);
      }
    }
  }

  template <class T>
  LRN_BN_DEVICE void store(T* data, const F (&values)[kHeld]) const {
    data += first + first_channel_ * stride();
#pragma unroll
    for (int i = 0; i < kHeld; i += N) {
      F lanes[N];
#pragma unroll
      for (int lane = 0; lane < N; ++lane) lanes[lane] = values[i + lane];
      const Pack<T, N> pack = narrow<T>(lanes);
      if (N == 1 || plan_.loads_packs) {
        if (has(i)) store_aligned(data + step(i) * stride(), pack);
      } else {
#pragma unroll
        for (int lane = 0; lane < N; ++lane) {
          if (has(i + lane)) data[step(i + lane)] = pack[lane];
        }
      }
    }
  }

  unsigned bits;  // of a thread's number, that tell a team's members apart
  int number;
  bool has_pixel = false;
  int64_t first = 0;  // the element of the pixel's first channel

 private:
  LRN_BN_DEVICE int step(int i) const { return (i / N * N << plan_.team_shift) + i % N; }
  LRN_BN_DEVICE int64_t stride() const { return N > 1 ? 1 : plan_.extent.inner; }

  const TeamPlan& plan_;
  int team_;
  int64_t first_channel_ = 0;
  int left_ = 0;
};

}  // namespace lrn_bn::cuda
