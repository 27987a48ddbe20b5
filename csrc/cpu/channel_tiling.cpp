#include "cpu/channel_tiling.h"

#include <numeric>

namespace lrn_bn::cpu {
namespace {

constexpr int64_t kSmallestTile = 32768;
constexpr int64_t kColumnAlignment = 32;  // a whole number of vectors on every instruction set
constexpr int64_t kShortestPlane = kColumnAlignment;
constexpr int64_t kPrefetchInStreamBytes = 1024;
constexpr int64_t kNarrowestRow = 256;
constexpr int64_t kShortestRunBytes = 8192;  // shorter runs defeat the hardware prefetcher
// A slab leaves 16 bytes of sums a channel, which these two keep a small fraction of the input.
constexpr int64_t kFewestRowsInSlab = 128;
constexpr int64_t kMostColumnSlabs = 256;

// Larger tiles have longer streams, once there are enough tiles to go round.
int64_t tiles_for(const Extent& extent) {
  const int64_t most = extent.size() / kSmallestTile;
  return std::max(std::min<int64_t>(most, 16), most / 8);
}

}  // namespace

Tiling::Tiling(const Extent& extent, int64_t element_bytes, const Context& context)
    : extent_(extent),
      prefetch_distance_(context.memory_access().prefetches ? kPrefetchInStreamBytes / element_bytes
                                                            : 0),
      by_columns_(extent.inner < kShortestPlane) {
  by_columns() ? cut_columns() : cut_planes(element_bytes);
}

void Tiling::cut_columns() {
  const int64_t row = extent_.channels * extent_.inner;
  channel_unit_ = kColumnAlignment;
  if (row > kMaxColumns) {
    // The last band also takes the channels that fill no unit.
    const int64_t units_in_band = kMaxColumns / (channel_unit_ * extent_.inner) - 1;
    bands_ = ceil_div(extent_.channels / channel_unit_, units_in_band);
  }
  if (bands_ == 1) {
    const int64_t aligned = kColumnAlignment / std::gcd(row, kColumnAlignment);
    fold_ = std::min(round_up(ceil_div(kNarrowestRow, row), aligned), kMaxColumns / row);
    fold_ = std::clamp<int64_t>(extent_.outer / 8, 1, fold_);
  }
  outer_cuts_ = power_of_two_at_most(
      std::min({tiles_for(extent_) / bands_, extent_.outer / kFewestRowsInSlab, kMostColumnSlabs}));
}

void Tiling::cut_planes(int64_t element_bytes) {
  const int64_t planes_in_run = ceil_div(kShortestRunBytes, extent_.inner * element_bytes);
  bands_ = planes_in_run == 1 ? extent_.channels
                              : power_of_two_at_most(extent_.channels / planes_in_run);
  while (ceil_div(extent_.channels, bands_) > kMaxPlanesInBand) bands_ *= 2;
  const int64_t slabs = power_of_two_at_most(tiles_for(extent_) / bands_);
  outer_cuts_ = std::min(slabs, extent_.outer);
  inner_cuts_ = power_of_two_at_most(std::min(slabs / outer_cuts_, extent_.inner / kSmallestTile));
}

Range Tiling::channels(Range bands) const {
  return piece(extent_.channels, bands_, bands, channel_unit_);
}

Tile Tiling::tile(int64_t band, int64_t slab) const {
  const int64_t outer_cut = slab / inner_cuts_, inner_cut = slab % inner_cuts_;
  return {piece(extent_.outer, outer_cuts_, {outer_cut, outer_cut + 1}, fold_),
          channels({band, band + 1}),
          piece(extent_.inner, inner_cuts_, {inner_cut, inner_cut + 1}, kColumnAlignment), slab};
}

}  // namespace lrn_bn::cpu
