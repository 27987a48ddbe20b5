// How a block shares out whole pixels. A team of threads holds one pixel's channels in registers.
//
// In channels last a team's members are neighbours, and on aligned data they load packs of N > 1
// channels. Otherwise neighbours take neighbouring pixels. A pixel with more channels than a block
// can hold is taken in chunks, which each pass loads again.
#pragma once

#include "cuda/pack.cuh"

namespace lrn_bn::cuda {

struct TeamPlan {
  Extent extent;
  int team_shift;  // a team has 1 << team_shift members
  int64_t chunks;
  int64_t tiles;  // of as many pixels as a block has teams

  TeamPlan(const Extent& extent, int held, int most_channels) : extent(extent), team_shift(0) {
    while (2 * team() * held <= most_channels && team() * held < extent.channels) ++team_shift;
    chunks = ceil_div(extent.channels, team() * held);
    tiles = ceil_div(extent.values_per_channel(), teams());
  }

  LRN_BN_HOST_DEVICE int team() const { return 1 << team_shift; }
  LRN_BN_HOST_DEVICE int teams() const { return kBlock >> team_shift; }
};

// Gives each thread the sums over those whose numbers differ from its own only in `bits`.
template <class F, int kSums>
LRN_BN_DEVICE void sum_across(unsigned bits, F (&sums)[kSums]) {
#pragma unroll
  for (int flipped = 1; flipped < kWarp; flipped *= 2) {
    if ((bits & flipped) == 0) continue;
#pragma unroll
    for (F& sum : sums) sum += __shfl_xor_sync(kWholeWarp, sum, flipped);
  }
  const unsigned warps = bits & ~(kWarp - 1u);
  if (warps == 0) return;
  F* const shared = shared_memory<F>();
#pragma unroll
  for (int s = 0; s < kSums; ++s) shared[s * kBlock + threadIdx.x] = sums[s], sums[s] = 0;
  __syncthreads();
  unsigned other = 0;
#pragma unroll 1
  do {
#pragma unroll
    for (int s = 0; s < kSums; ++s)
      sums[s] += shared[s * kBlock + ((threadIdx.x & ~warps) | other)];
    other = (other - warps) & warps;  // the next number with no other bits
  } while (other != 0);
  __syncthreads();
}

// A thread's place in its team, and in the tensor. It holds up to kHeld values of each tensor, in
// runs.
template <class F, int N, int kHeld>
class Member {
 public:
  static constexpr int kRun = N > 1 ? N : 16 / sizeof(F);
  static constexpr int kPacks = kHeld / N;

  LRN_BN_DEVICE explicit Member(const TeamPlan& plan) : plan_(plan) {
    const bool are_neighbours = N > 1 || plan.extent.inner == 1;
    bits = are_neighbours ? plan.team() - 1 : kBlock - plan.teams();
    number = are_neighbours ? threadIdx.x & bits : threadIdx.x / plan.teams();
    team = are_neighbours ? threadIdx.x >> plan.team_shift : threadIdx.x & ~bits;
  }

  // The channel of a member's ith value, within a chunk.
  LRN_BN_DEVICE int channel(int member, int i) const {
    return ((i / N << plan_.team_shift) + member) * N + i % N;
  }

  // Past the last pixel, a team has no values.
  LRN_BN_DEVICE void go_to(int64_t tile) {
    const auto [outer, channels, inner] = plan_.extent;
    const int64_t pixel = tile * plan_.teams() + team;
    has_pixel = pixel < outer * inner;
    first = N > 1 ? pixel * channels : pixel + pixel / inner * (channels - 1) * inner;
  }

  LRN_BN_DEVICE void go_to_chunk(int64_t chunk) {
    const int64_t own = (chunk * kHeld << plan_.team_shift) + number * N;
    const int left = smaller<int64_t>(plan_.extent.channels - own, kHeld << plan_.team_shift);
    values_ = has_pixel && left > 0 ? (((left - 1) / N >> plan_.team_shift) + 1) * N : 0;
    offset_ = first + own * channel_stride();
  }

  // Calls body(i) for the first value of each run that the thread has some of.
  template <class Body>
  LRN_BN_DEVICE void for_each_run(Body body) const {
#pragma unroll
    for (int i = 0; i < kHeld; i += kRun) {
      if (i < values_) body(i);
    }
  }

  // Within such a run.
  LRN_BN_DEVICE bool has(int i) const { return N > 1 || i % kRun == 0 || i < values_; }

  template <class Body>
  LRN_BN_DEVICE void for_each_value(Body body) const {
    for_each_run([&](int run) {
#pragma unroll
      for (int i = run; i < run + kRun; ++i) {
        if (has(i)) body(i);
      }
    });
  }

  // Every load is issued before any is used.
  template <class T>
  LRN_BN_DEVICE void load(const T* data, Pack<T, N> (&packs)[kPacks]) const {
    data += offset_;
#pragma unroll
    for (int k = 0; k < kPacks; ++k, data += pack_stride()) {
      packs[k] = {};
      if (k * N < values_) packs[k] = load_aligned<N>(data);
    }
  }

  // Stores one run after another.
  template <class T>
  class Writer {
   public:
    LRN_BN_DEVICE Writer(const Member& member, T* data)
        : member_(member), next_(data + member.offset_) {}

    LRN_BN_DEVICE void store(int run, const F (&values)[kRun]) {
#pragma unroll
      for (int k = 0; k < kRun; k += N, next_ += member_.pack_stride()) {
        F lanes[N];
#pragma unroll
        for (int lane = 0; lane < N; ++lane) lanes[lane] = values[k + lane];
        if (member_.has(run + k)) store_aligned(next_, narrow<T>(lanes));
      }
    }

   private:
    const Member& member_;
    T* next_;
  };

  unsigned bits;  // of a thread's number, that tell a team's members apart
  int number;
  int team;
  bool has_pixel = false;
  int64_t first = 0;  // the element of the pixel's first channel

 private:
  LRN_BN_DEVICE int64_t channel_stride() const { return N > 1 ? 1 : plan_.extent.inner; }
  LRN_BN_DEVICE int64_t pack_stride() const { return (N << plan_.team_shift) * channel_stride(); }

  const TeamPlan& plan_;
  int64_t offset_ = 0;  // of its first value
  int values_ = 0;
};

}  // namespace lrn_bn::cuda
