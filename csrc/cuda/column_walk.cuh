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
    int64_t start;   // of split 0
    int64_t stride;  // between a thread's packs
    Divisor inner;
    Divisor tile_packs;
    int tile_rows;

    int threads() const { return kBlock; }
    Extent partials() const {
      return {schedule.splits * slices_per_row, extent.channels, extent.inner};
    }
    bool holds_whole_channels() const {
      const bool has_whole = schedule.tiles.value() == 1 || slices_per_row * extent.inner == 1;
      return has_whole && schedule.splits == 1;
    }
  };

  // Each block of a second pass reads its tile's partial sums, so narrower tiles read fewer. Both
  // passes choose the same width.
  static Plan plan(const Demand& demand) {
    constexpr int kNarrowestTile = 4;
    const auto is_too_wide = [&](int tile) {
      const Plan first = plan(demand, Sweep::kSumming, tile);
      if (first.tile_rows * first.width >= first.size) return false;  // more rows would be idle
      const int64_t reread =
          plan(demand, Sweep::kBackwards, tile).schedule.splits * first.partials().size();
      return reread * sizeof(SumPair<F>) > first.size * sizeof(T) / 8;
    };
    int widest = kWarp;
    while (widest > kNarrowestTile && is_too_wide(widest)) widest /= 2;
    return plan(demand, demand.kind, widest);
  }

  template <class Coefficients>
  static constexpr size_t kCoefficientBytes =
      round_up(2 * kLanes * (kWarp + 1) * sizeof(Coefficients), 16);
  static constexpr size_t kSumBytes = kLanes * (kBlock + 1) * sizeof(SumPair<F>);

  LRN_BN_DEVICE ColumnWalk(const Plan& plan, unsigned block)
      : plan_(plan), split_(plan.schedule.split(block)) {
    const int tile_columns = plan.tile_packs.value() * kLanes;
    first_column_ = int64_t{plan.schedule.tile(block)} * tile_columns;
    columns_ = smaller<int64_t>(plan.width - first_column_, tile_columns);
    pack_ = plan.tile_packs.remainder(threadIdx.x);
    const int row = plan.tile_packs.quotient(threadIdx.x);
    const bool has_work = row < plan.tile_rows && pack_ * kLanes < columns_;
    if (!has_work) pack_ = 0;
    end_ = has_work ? plan.size : 0;
    position = plan.start + (int64_t{split_} * plan.tile_rows + row) * plan.width + first_column_ +
               pack_ * kLanes;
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

  // Finishes the tile's channels, and gives each lane its result. Just one block writes for each.
  template <class Earlier, class Finish, class Meanwhile, class Coefficients>
  LRN_BN_DEVICE void share(const Earlier& partials, const Finish& finish, SumPair<F>* sum_space,
                           Meanwhile meanwhile, Coefficients (&mine)[kChannelsPerThread]) const {
    Coefficients* const by_lane = shared_memory<Coefficients>();
    Coefficients* const by_channel = by_lane + kLanes * (kWarp + 1);
    const int inner = plan_.inner.value(), column = threadIdx.x;
    ChannelRun run = {first_column_, columns_, plan_.extent.channels};
    int lead = 0;
    const bool are_channels = plan_.width == run.channels;  // the columns
    if (!are_channels) {
      lead = static_cast<int>(first_column_ % inner);
      run.first = first_column_ / inner % run.channels;
      run.count = smaller<int64_t>(plan_.inner.quotient(lead + columns_ - 1) + 1, run.channels);
    }
    Coefficients& of_column = by_lane[threadIdx.x % kLanes * (kWarp + 1) + threadIdx.x / kLanes];
    finish_in_block(
        partials, run, sum_space, finish,
        [&](int64_t channel) {
          return split_ == 0 && within<int64_t>(channel * inner - first_column_, columns_);
        },
        meanwhile,
        [&](const Coefficients& result) {
          (are_channels ? of_column : by_channel[column]) = result;
        });
    __syncthreads();
    if (!are_channels) {
      if (column < columns_)
        of_column = by_channel[plan_.inner.quotient(lead + column) % run.count];
      __syncthreads();
    }
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) mine[lane] = by_lane[lane * (kWarp + 1) + pack_];
  }

  LRN_BN_DEVICE void write_partials(const SumPair<F> (&sums)[kLanes], SumPair<F>* shared,
                                    SumPair<F>* partials) const {
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane)
      shared[lane * (kBlock + 1) + threadIdx.x] = sums[lane];
    __syncthreads();
    // A narrow tile has many rows, so a team of neighbouring threads shares each column.
    const int shift = smaller(__clz(columns_ - 1) - __clz(kBlock - 1), 5);
    const int column = threadIdx.x >> shift, member = threadIdx.x & ((1 << shift) - 1);
    Accumulator<F> rows;
    if (column < columns_) {
      const SumPair<F>* top = shared + column % kLanes * (kBlock + 1) + column / kLanes;
      for (int row = member; row < plan_.tile_rows; row += 1 << shift) {
        rows.add(top[row * plan_.tile_packs.value()]);
      }
    }
    const SumPair<F> total = team_sum(rows.total(), 1 << shift);
    if (member == 0 && column < columns_)
      partials[split_ * plan_.width + first_column_ + column] = total;
  }

  int64_t position;  // the offset of the next pack

 private:
  static Plan plan(const Demand& demand, Sweep kind, int widest_tile) {
    constexpr int64_t kNarrowestRow = 8 * kLanes;
    const Extent& extent = demand.extent;
    const int64_t slice = extent.channels * extent.inner;
    const int64_t slices =
        round_up(ceil_div(kNarrowestRow, slice), kLanes / std::gcd<int64_t>(slice, kLanes));
    const int64_t width = slices * slice, packs = width / kLanes;
    const int64_t tiles = ceil_div(packs, widest_tile);
    // Tiles of equal width, which meet at the edge of a 32-byte sector.
    const int tile_packs = tiles == 1 ? packs : round_up(ceil_div(packs, tiles), 2);
    const int tile_rows = kBlock / tile_packs;
    const int64_t steps = ceil_div(extent.size(), width * tile_rows);
    const bool saves_a_launch =
        demand.may_share_a_launch && (tiles == 1 || width == extent.channels);
    // Every block writes a tile of partial sums, so one wave is best where the tiles fill it well.
    const int waves = tiles <= demand.wave / 8 ? 1 : 8;
    const Schedule schedule = make_schedule(
        tiles, steps, best_splitting(tiles, steps, demand.wave, waves, saves_a_launch).splits,
        kind);
    const int64_t step = tile_rows * width;
    return {extent,
            schedule,
            extent.size(),
            slices,
            width,
            schedule.first_step() * step,
            schedule.step_stride() * step,
            Divisor(extent.inner),
            Divisor(tile_packs),
            tile_rows};
  }

  const Plan& plan_;
  const unsigned split_;
  int64_t first_column_;
  int64_t end_;
  int columns_;
  int pack_;
};

}  // namespace lrn_bn::cuda
