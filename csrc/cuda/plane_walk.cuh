// The walk for large planes: a block stays in one channel and goes through its planes.
//
// A plane is covered by slots, which are the tensor's aligned packs that overlap it. So a 55x55
// plane is read 16 bytes at a time too, and only its first and last slot have lanes masked off.
#pragma once

#include "cuda/walk.cuh"

namespace lrn_bn::cuda {

template <class T>
class PlaneWalk {
 public:
  using F = Compute<T>;
  static constexpr int kLanes = kPackSize<T>;
  static constexpr int kChannelsPerThread = 1;
  static constexpr bool kMasksLanes = true;

  struct Plan {
    Extent extent;
    Schedule schedule;
    int64_t size;
    int64_t slice;         // from one plane of a channel to its next
    int64_t slots;         // a plane
    int64_t slot_stride;   // from a thread's pack to its next: so many slots on, in [0, slots),
    int64_t plane_stride;  // of the plane that starts so many elements on
    int block_threads;

    int threads() const { return block_threads; }
    LRN_BN_HOST_DEVICE Extent partials() const { return {schedule.splits, extent.channels, 1}; }
  };

  static Plan plan(const Extent& extent, Sweep kind, int64_t wave) {
    const int64_t worst_lead = extent.inner % kLanes == 0 ? 0 : kLanes - 1;
    const int64_t slots = ceil_div(extent.inner + worst_lead, kLanes);
    const int64_t packs = extent.outer * slots;
    const int threads = smaller<int64_t>(round_up(ceil_div(packs, 4), kWarp), kBlock);
    const Schedule schedule =
        make_schedule(extent.channels, ceil_div(packs, threads), 8, kind, wave);
    const int64_t stride = schedule.step_stride() * threads;
    const int64_t slot_stride = (stride % slots + slots) % slots;
    const int64_t slice = extent.channels * extent.inner;
    const int64_t plane_stride = (stride - slot_stride) / slots * slice;
    return {extent, schedule, extent.size(), slice, slots, slot_stride, plane_stride, threads};
  }

  template <class Coefficients>
  static constexpr size_t kCoefficientBytes = round_up(sizeof(Coefficients), 16);
  static constexpr size_t kSumBytes = kTeamSumBytes<F>;

  LRN_BN_DEVICE PlaneWalk(const Plan& plan, unsigned block) : plan_(plan), block_(block) {
    const int64_t pack = plan.schedule.first_step(block_) * blockDim.x + threadIdx.x;
    position.plane =
        pack / plan.slots * plan.slice + plan.schedule.tile(block_) * plan.extent.inner;
    position.slot = pack % plan.slots;
  }

  LRN_BN_DEVICE Spot next() {
    const int lead = static_cast<int>(position.plane & (kLanes - 1));
    const int64_t end =
        within(position.plane, plan_.size) ? position.plane + plan_.extent.inner : 0;
    Spot spot = spot_before<T>(position.plane - lead + position.slot * kLanes, end);
    if (position.slot == 0) spot.lanes &= ~0u << lead;
    position.plane += plan_.plane_stride;
    position.slot += plan_.slot_stride;
    if (position.slot >= plan_.slots) {
      position.slot -= plan_.slots;
      position.plane += plan_.slice;
    }
    return spot;
  }

  LRN_BN_DEVICE Spot next_assuming_whole() { return next(); }

  // As in the column walk.
  template <class Coefficients, class Function>
  LRN_BN_DEVICE void share(const Partials<F>& partials, Function compute, SumPair<F>* sum_space,
                           Coefficients (&mine)[kChannelsPerThread]) const {
    Coefficients* const shared = shared_memory<Coefficients>();
    finish_in_block(partials, plan_.schedule.tile(block_), 1, sum_space,
                    [&](int64_t channel, const Sums& sums) {
                      *shared = compute(channel, sums, plan_.schedule.split(block_) == 0);
                    });
    __syncthreads();
    mine[0] = *shared;
  }

  LRN_BN_DEVICE void write_partials(const SumPair<F> (&sums)[kLanes], SumPair<F>* shared,
                                    SumPair<F>* partials) const {
    Accumulator<F> lanes;
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) lanes.add(sums[lane]);
    const SumPair<F> total = block_sum(lanes.total(), shared);
    if (threadIdx.x == 0) partials[block_] = total;
  }

  struct {
    int64_t plane;  // its offset
    int64_t slot;
  } position;

 private:
  const Plan& plan_;
  const unsigned block_;
};

}  // namespace lrn_bn::cuda
