// Cuts a tensor into pieces that each hold whole groups, and lie in one stretch of memory.
//
// A piece is a small batch norm of its own, up to where its channels are merged into groups. So
// its second pass finds it in cache. The cuts depend on the shape alone.
#pragma once

#include "cpu/channel_tiling.h"

namespace lrn_bn::cpu {

struct Piece {
  Extent extent;
  Range groups;  // among the tensor's
  int64_t first_element;
};

class Pieces {
 public:
  explicit Pieces(const Groups& groups) : groups_(groups), count_(groups.samples) {
    if (!groups.are_contiguous()) return;
    const int64_t most = groups.samples * groups.sample.size() / kElementsPerThread;
    count_ = std::min(power_of_two_at_most(most), groups.samples * groups.in_sample());
  }

  // Calls work(piece, threads), where `threads` is null if the calling thread is to do it alone,
  // and finish() on that thread after its last piece.
  template <class Work, class Finish>
  void for_each(const Context& context, int64_t element_bytes, Work work, Finish finish) const {
    if (are_better_shared(context, element_bytes)) {
      for (int64_t index = 0; index < count_; ++index) work(at(index), &context);
      return;
    }
    parallel_for(context, count_, at(0).extent.size(), [&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end; ++index) work(at(index), nullptr);
      finish();
    });
  }

 private:
  // With so much for each thread, meeting between the phases costs nothing.
  static constexpr int64_t kLargeShare = 1 << 18;

  Piece at(int64_t index) const {
    const Range groups = piece(groups_.samples * groups_.in_sample(), count_, {index, index + 1});
    const Extent extent{groups_.sample.outer, groups.size() * groups_.size, groups_.sample.inner};
    return {extent, groups, groups.begin * groups_.size * extent.values_per_channel()};
  }

  bool are_better_shared(const Context& context, int64_t element_bytes) const {
    const int64_t threads = context.threads();
    const auto busy = [&](int64_t tasks) { return 1.0 * tasks / round_up(tasks, threads); };
    const Tiling tiling(at(0).extent, element_bytes, context);
    const double when_shared = busy(tiling.bands() * tiling.slabs());
    // One large piece at a time needs less of the cache that the cores have in common.
    if (tiling.extent().size() >= threads * kLargeShare) return when_shared >= 0.9 * busy(count_);
    return 0.75 * when_shared > busy(count_);
  }

  const Groups groups_;
  int64_t count_;
};

}  // namespace lrn_bn::cpu
