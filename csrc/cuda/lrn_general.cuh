// LRN with any window, any beta and any layout, and all of float64.
//
// A block takes a few pixels with all their channels, a team of threads for each. Its workspace
// is shared memory, or a slice of scratch memory where not even one pixel fits there.
#pragma once

#include "cuda/lrn_math.cuh"
#include "cuda/window_sums.cuh"

namespace lrn_bn::cuda {

template <class F>
struct GeneralLrnPlan {
  int pixels_per_block;  // a power of two
  int64_t pixel_space;   // workspace values a pixel
  F* scratch;
};

template <class T, class Index, class F>
LRN_BN_DEVICE void lrn_of_pixel(const LrnJob<T, F>& job, int64_t pixel, Team team,
                                Strided<F, Index> workspace) {
  const Index channels = job.extent.channels, before = job.before, after = job.after;
  const Strided<F, Index> results = workspace, terms = workspace.from(channels);
  const bool active = pixel < job.extent.values_per_channel();
  const Index todo = active ? channels : 0;
  const int64_t start = pixel_offset(job.extent, pixel);
  const auto at = [&](Index c) { return start + c * job.extent.inner; };
  // Calls use(c, x, dy, y) for this thread's channels, with several channels' loads in flight.
  const auto for_each_channel = [&](const T* dy, const T* y, auto use) {
    constexpr int kInFlight = 4;
    for (Index first = team.member; first < todo; first += kInFlight * team.size) {
      T loaded[kInFlight][3] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int64_t offset = at(smaller(first + i * team.size, channels - 1));
        loaded[i][0] = job.x[offset];
        if (dy != nullptr) loaded[i][1] = dy[offset];
        if (y != nullptr) loaded[i][2] = y[offset];
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const Index c = first + i * team.size;
        if (c < channels) use(c, widen(loaded[i][0]), widen(loaded[i][1]), widen(loaded[i][2]));
      }
    }
  };

  for_each_channel(nullptr, nullptr, [&](Index c, F x, F, F) { terms[c] = x * x; });
  for_each_window(terms, channels, before, after, team, active,
                  [&](Index c, F sum) { results[c] = job.math.norm(sum); });
  for_each_channel(job.dy, job.y, [&](Index c, F x, F dy, F y) {
    const F norm = results[c], power = job.math.power(norm);
    if (job.dy == nullptr) {
      job.output[at(c)] = narrow<T>(static_cast<Compute<T>>(x * power));
    } else {
      results[c] = dy * power;
      terms[c] = (job.y != nullptr ? dy * y : results[c] * x) / norm;
    }
  });
  if (job.dy == nullptr) return;
  for_each_window(terms, channels, after, before, team, active, [&](Index c, F sum) {
    results[c] = job.math.dx(results[c], widen(job.x[at(c)]), sum);
  });
  for (Index c = team.member; c < todo; c += team.size)
    job.output[at(c)] = narrow<T>(static_cast<Compute<T>>(results[c]));
}

template <class T, class F, bool kShared>
__global__ void __launch_bounds__(kBlock, 2)
    lrn_general_kernel(LrnJob<T, F> job, GeneralLrnPlan<F> plan) {
  using Index = std::conditional_t<kShared, int, int64_t>;
  const int pixels = plan.pixels_per_block, team_size = kBlock / pixels, thread = threadIdx.x;
  F* const space =
      kShared ? shared_memory<F>() : plan.scratch + blockIdx.x * plan.pixel_space * pixels;
  // Adjacent threads go along whichever axis is adjacent in memory, and so does the workspace.
  const bool channels_last = job.extent.inner == 1;
  const int mine = channels_last ? thread / team_size : thread % pixels;
  const Team team = {channels_last ? thread % team_size : thread / pixels, team_size};
  const Strided<F, Index> workspace = {space + (channels_last ? mine * plan.pixel_space : mine),
                                       channels_last ? 1 : pixels};
  for (int64_t first = int64_t{blockIdx.x} * pixels; first < job.extent.values_per_channel();
       first += int64_t{gridDim.x} * pixels) {
    lrn_of_pixel(job, first + mine, team, workspace);
  }
}

template <class T, class F>
void launch_general_lrn(const LrnJob<T, F>& job, Context& context) {
  constexpr int64_t kScratchBytes = 32 << 20;
  const int64_t pixels = job.extent.values_per_channel();
  // Odd, to spread the pixels of channels-last data over the banks.
  const int64_t pixel_space = (job.extent.channels + size_with_tree(job.extent.channels)) | 1;
  const int64_t pixel_bytes = pixel_space * sizeof(F);
  const bool shared = pixel_bytes <= int64_t{kSharedBytesLimit};
  int per_block = job.extent.inner == 1 ? 1 : 8;
  if (shared) {
    per_block = kBlock;
    while (per_block * pixel_bytes > int64_t{kSharedBytesLimit}) per_block /= 2;
  }
  while (per_block >= 2 * pixels) per_block /= 2;
  const int64_t block_bytes = per_block * pixel_bytes;
  GeneralLrnPlan<F> plan = {per_block, pixel_space, nullptr};
  int64_t blocks = smaller<int64_t>(ceil_div(pixels, per_block), INT32_MAX);
  if (shared) {
    return launch(lrn_general_kernel<T, F, true>,
                  {blocks, kBlock, static_cast<size_t>(block_bytes)}, context, job, plan);
  }
  blocks = smaller(blocks, ceil_div(kScratchBytes, block_bytes));
  plan.scratch = scratch<F>(context, blocks * per_block * pixel_space);
  launch(lrn_general_kernel<T, F, false>, {blocks}, context, job, plan);
}

}  // namespace lrn_bn::cuda
