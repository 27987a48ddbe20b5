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

  // So many slots on, in [0, slots), of the plane that starts so many elements on.
  struct Place {
    int64_t plane;
    unsigned slot;
  };

  struct Plan {
    Extent extent;
    Schedule schedule;
    int64_t size;
    int64_t slice;  // from one plane of a channel to its next
    Divisor slots;  // a plane
    // Those that have all their lanes, wherever their plane starts.
    unsigned first_whole_slot;
    unsigned whole_slots;
    Place start;   // of split 0 in channel 0
    Place stride;  // from a thread's pack to its next
    int team;      // the threads that take a step together

    int threads() const { return team; }
    Extent partials() const { return {schedule.splits, extent.channels, 1}; }
    bool holds_whole_channels() const { return schedule.splits == 1; }
  };

  static int64_t slots_in(const Extent& extent) {
    return ceil_div(extent.inner + (extent.inner % kLanes == 0 ? 0 : kLanes - 1), kLanes);
  }

  // More and smaller blocks to a multiprocessor can save a half-empty last wave.
  static Plan plan(const Demand& demand) {
    constexpr int kFewest = kSweepBlocksPerMultiprocessor;
    const int64_t packs = demand.extent.outer * slots_in(demand.extent);
    Splitting best = {1, INT64_MAX};
    int best_team = 0;
    for (int resident = kFewest; resident <= 2 * kFewest; ++resident) {
      const int most = kFewest * kBlock / resident / kWarp * kWarp;
      const int team = smaller<int64_t>(round_up(ceil_div(packs, 4), kWarp), most);
      const Splitting splitting =
          best_splitting(demand.extent.channels, ceil_div(packs, team),
                         demand.wave * resident / kFewest, 8, demand.may_share_a_launch);
      // Small blocks have more channels in flight, which L2 must hold until their second pass.
      if (splitting.time < best.time - best.time / 8) best = splitting, best_team = team;
    }
    return plan(demand.extent, demand.kind, best_team, best.splits);
  }

  static Plan plan(const Extent& extent, Sweep kind, int team, int64_t splits) {
    const int64_t slots = slots_in(extent), slice = extent.channels * extent.inner;
    const Schedule schedule =
        make_schedule(extent.channels, ceil_div(extent.outer * slots, team), splits, kind);
    const auto after = [&](int64_t steps) {
      const int64_t packs = steps * team, slot = (packs % slots + slots) % slots;
      return Place{(packs - slot) / slots * slice, static_cast<unsigned>(slot)};
    };
    const unsigned has_edges = extent.inner % kLanes != 0;
    const auto whole = static_cast<unsigned>(larger<int64_t>(extent.inner / kLanes - has_edges, 0));
    return {extent,
            schedule,
            extent.size(),
            slice,
            Divisor(slots),
            has_edges,
            whole,
            after(schedule.first_step()),
            after(schedule.step_stride()),
            team};
  }

  template <class Coefficients>
  static constexpr size_t kCoefficientBytes = round_up(sizeof(Coefficients), 16);
  static constexpr size_t kSumBytes = kTeamSumBytes<F>;

  LRN_BN_DEVICE PlaneWalk(const Plan& plan, unsigned block)
      : PlaneWalk(plan, plan.schedule.tile(block), plan.schedule.split(block), threadIdx.x) {}

  LRN_BN_DEVICE PlaneWalk(const Plan& plan, unsigned channel, unsigned split, unsigned member)
      : plan_(plan), channel_(channel), split_(split) {
    const unsigned pack = plan.start.slot + split * plan.team + member;
    position = {
        plan.start.plane + plan.slots.quotient(pack) * plan.slice + channel * plan.extent.inner,
        plan.slots.remainder(pack)};
  }

  LRN_BN_DEVICE Spot next() {
    Spot spot = {0, 0};
    if (within(position.plane, plan_.size)) {
      spot = {(position.plane & -kLanes) + int64_t{position.slot} * kLanes, kAllLanes<T>};
      if (position.slot - plan_.first_whole_slot >= plan_.whole_slots) {
        spot = spot_before<T>(spot.offset, position.plane + plan_.extent.inner);
        if (position.slot == 0) spot.lanes &= ~0u << (position.plane & (kLanes - 1));
      }
    }
    position.plane += plan_.stride.plane;
    position.slot += plan_.stride.slot;
    if (position.slot >= plan_.slots.value()) {
      position.slot -= plan_.slots.value();
      position.plane += plan_.slice;
    }
    return spot;
  }

  LRN_BN_DEVICE Spot next_assuming_whole() { return next(); }

  // As in the column walk.
  template <class Earlier, class Finish, class Meanwhile, class Coefficients>
  LRN_BN_DEVICE void share(const Earlier& partials, const Finish& finish, SumPair<F>* sum_space,
                           Meanwhile meanwhile, Coefficients (&mine)[kChannelsPerThread]) const {
    Coefficients* const shared = shared_memory<Coefficients>();
    finish_in_block(
        partials, {channel_, 1, plan_.extent.channels}, sum_space, finish,
        [&](int64_t) { return split_ == 0; }, meanwhile,
        [&](const Coefficients& result) { *shared = result; });
    __syncthreads();
    mine[0] = *shared;
  }

  // A thread's lanes are all of one channel.
  static LRN_BN_DEVICE SumPair<F> over_lanes(const SumPair<F> (&sums)[kLanes]) {
    SumPair<F> tree[kLanes];
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) tree[lane] = sums[lane];
#pragma unroll
    for (int half = kLanes / 2; half > 0; half /= 2) {
#pragma unroll
      for (int lane = 0; lane < half; ++lane) {
        tree[lane].first += tree[lane + half].first;
        tree[lane].second += tree[lane + half].second;
      }
    }
    return tree[0];
  }

  LRN_BN_DEVICE void write_partials(const SumPair<F> (&sums)[kLanes], SumPair<F>* shared,
                                    SumPair<F>* partials) const {
    const SumPair<F> total = block_sum(over_lanes(sums), shared);
    if (threadIdx.x == 0) partials[split_ * plan_.extent.channels + channel_] = total;
  }

  Place position;

 private:
  const Plan& plan_;
  const unsigned channel_;
  const unsigned split_;
};

}  // namespace lrn_bn::cuda
