// The walk for channels-last data and for small planes.
//
// The tensor is a matrix whose columns each belong to one channel, and a thread goes down a pack
// of columns. A row is as many (channels x inner) slices as make it a whole number of packs, so
// 3 channels or a 7x7 plane are read 16 bytes at a time as well. The last row may be short.
#pragma once

#include <numeric>

#include "cuda/walk.cuh"

namespace lrn_bn::cuda {

template <class T>
class ColumnWalk {
 public:
  using F = Compute<T>;
  static constexpr int kLanes = kPackSize<T>;
  static constexpr int kChannelsPerThread = kLanes;
  static constexpr bool kMasksLanes = false;  // of packs that lie wholly in the tensor

  struct Plan {
    Extent extent;
    Schedule schedule;
    int64_t size;
    int64_t slices_per_row;
    int64_t width;
    int64_t stride;  // between a thread's packs
    int tile_packs;
    int tile_rows;

    int threads() const { return kBlock; }
    LRN_BN_HOST_DEVICE Extent partials() const {
      return {schedule.splits * slices_per_row, extent.channels, extent.inner};
    }
  };

  static Plan plan(const Extent& extent, Sweep kind, int64_t wave) {
    constexpr int64_t kNarrowestRow = 8 * kLanes;
    const int64_t slice = extent.channels * extent.inner;
    const int64_t slices =
        round_up(ceil_div(kNarrowestRow, slice), kLanes / std::gcd<int64_t>(slice, kLanes));
    const int64_t width = slices * slice;
    const int64_t packs = width / kLanes;
    // Each block of a second pass reads its tile's partial sums, so narrower tiles read fewer.
    const int64_t affordable = larger<int64_t>(extent.size() * sizeof(T) / 8, 8 << 20);
    const auto reread = [&](int64_t tile) {
      const int64_t splits = smaller(wave / ceil_div(packs, tile), extent.outer);
      return wave * splits * smaller(tile, packs) * kLanes * int64_t{sizeof(SumPair<F>)};
    };
    int64_t widest = kWarp;
    while (widest > 4 && reread(widest) > affordable) widest /= 2;
    const int64_t tiles = ceil_div(packs, widest);
    // Tiles of equal width, which meet at the edge of a 32-byte sector.
    const int tile_packs = tiles == 1 ? packs : round_up(ceil_div(packs, tiles), 2);
    const int tile_rows = kBlock / tile_packs;
    // Every block writes a tile of partial sums, so one wave is best where the tiles fill it well.
    const Schedule schedule = make_schedule(tiles, ceil_div(extent.size(), width * tile_rows),
                                            tiles <= wave / 8 ? 1 : 8, kind, wave);
    const int64_t stride = schedule.step_stride() * tile_rows * width;
    return {extent, schedule, extent.size(), slices, width, stride, tile_packs, tile_rows};
  }

  template <class Coefficients>
  static constexpr size_t kCoefficientBytes =
      round_up(2 * kLanes * (kWarp + 1) * sizeof(Coefficients), 16);
  static constexpr size_t kSumBytes = kLanes * (kBlock + 1) * sizeof(SumPair<F>);

  LRN_BN_DEVICE ColumnWalk(const Plan& plan, unsigned block) : plan_(plan), block_(block) {
    first_column_ = plan.schedule.tile(block_) * plan.tile_packs * kLanes;
    columns_ = smaller<int64_t>(plan.width - first_column_, plan.tile_packs * kLanes);
    pack_ = threadIdx.x % plan.tile_packs;
    const int row = threadIdx.x / plan.tile_packs;
    const bool has_work = row < plan.tile_rows && pack_ * kLanes < columns_;
    if (!has_work) pack_ = 0;
    end_ = has_work ? plan.size : 0;
    position = (plan.schedule.first_step(block_) * plan.tile_rows + row) * plan.width +
               first_column_ + pack_ * kLanes;
  }

  LRN_BN_DEVICE Spot next() {
    const Spot spot = spot_before<T>(position, end_);
    position += plan_.stride;
    return spot;
  }

  // Cheaper, but wrong for a partial pack at the tensor's end.
  LRN_BN_DEVICE Spot next_assuming_whole() {
    const bool inside = within(position, end_);
    return {next().offset, inside ? kAllLanes<T> : 0};
  }

  // Calls compute(channel, sums, writes) for the tile's channels, and gives each lane its result.
  // `writes` holds in just one block for each channel.
  template <class Coefficients, class Function>
  LRN_BN_DEVICE void share(const Partials<F>& partials, Function compute, SumPair<F>* sum_space,
                           Coefficients (&mine)[kChannelsPerThread]) const {
    Coefficients* const shared = shared_memory<Coefficients>();
    Coefficients* const by_channel = shared + kLanes * (kWarp + 1);
    const int64_t channels = plan_.extent.channels;
    const int inner = static_cast<int>(plan_.extent.inner), column = threadIdx.x;
    const int lead = static_cast<int>(first_column_ % inner);
    const int count = smaller<int64_t>((lead + columns_ - 1) / inner + 1, channels);
    finish_in_block(partials, first_column_ / inner % channels, count, sum_space,
                    [&](int64_t channel, const Sums& sums) {
                      const bool is_home =
                          within<int64_t>(channel * inner - first_column_, columns_);
                      by_channel[threadIdx.x] =
                          compute(channel, sums, is_home && plan_.schedule.split(block_) == 0);
                    });
    __syncthreads();
    if (column < columns_) {
      shared[column % kLanes * (kWarp + 1) + column / kLanes] =
          by_channel[(lead + column) / inner % count];
    }
    __syncthreads();
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) mine[lane] = shared[lane * (kWarp + 1) + pack_];
  }

  LRN_BN_DEVICE void write_partials(const SumPair<F> (&sums)[kLanes], SumPair<F>* shared,
                                    SumPair<F>* partials) const {
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane)
      shared[lane * (kBlock + 1) + threadIdx.x] = sums[lane];
    __syncthreads();
    const int column = threadIdx.x;
    if (column >= columns_) return;
    const SumPair<F>* top = shared + column % kLanes * (kBlock + 1) + column / kLanes;
    Accumulator<F> total;
    for (int row = 0; row < plan_.tile_rows; ++row) total.add(top[row * plan_.tile_packs]);
    partials[plan_.schedule.split(block_) * plan_.width + first_column_ + column] = total.total();
  }

  int64_t position;  // the offset of the next pack

 private:
  const Plan& plan_;
  const unsigned block_;
  int64_t first_column_;
  int64_t end_;
  int columns_;
  int pack_;
};

}  // namespace lrn_bn::cuda
