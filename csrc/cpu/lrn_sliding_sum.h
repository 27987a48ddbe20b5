// The sum of the last `size` rows pushed. After next(), a Step takes each vector of one more row.
#pragma once

#include "cpu/runtime.h"
#include "cpu/simd/vec.h"

namespace lrn_bn::cpu {

// Keeps the earlier rows' vectors side by side, and replaces the oldest: one store a push.
template <class F>
class ShortSum {
  static constexpr int64_t kSlots = 4;

 public:
  static constexpr int64_t kLongest = kSlots + 1;

  struct Step {
    F* slots;
    F* oldest;

    Vec<F> push(int64_t i, Vec<F> value) const {
      const F* p = slots + i * kSlots;
      Vec<F> earlier =
          (load(p) + load(p + kLanes<F>)) + (load(p + 2 * kLanes<F>) + load(p + 3 * kLanes<F>));
      store(oldest + i * kSlots, value);
      return earlier + value;
    }
  };

  // A window of one row writes to a second copy of the slots, which is never read.
  ShortSum(int64_t size, int64_t pitch)
      : used_(size - 1), spare_(used_ == 0 ? kSlots * pitch : 0), slots_(kSlots * pitch + spare_) {}

  void restart(int64_t width) {
    std::fill_n(slots_.data(), kSlots * round_up(width, kLanes<F>), F{0});
    oldest_ = 0;
  }

  Step next() {
    if (++oldest_ >= used_) oldest_ = 0;
    return {slots_.data(), slots_.data() + spare_ + oldest_ * kLanes<F>};
  }

 private:
  int64_t used_, spare_;
  Buffer<F> slots_;
  int64_t oldest_ = 0;
};

// Its cost does not depend on `size` (van Herk; Gil and Werman). Rows come in blocks of `size`, and
// a window is a suffix of the previous block plus a prefix of the current one.
template <class F>
class LongSum {
 public:
  struct Step {
    const F* prefix_before;
    F* prefix;
    F* row;
    const F* suffix;

    Vec<F> push(int64_t i, Vec<F> value) const {
      const Vec<F> sum = load(prefix_before + i) + value;
      store(prefix + i, sum);
      store(row + i, value);
      return sum + load(suffix + i);
    }
  };

  LongSum(int64_t size, int64_t pitch) : size_(size), pitch_(pitch), rows_((size + 2) * pitch) {
    std::fill_n(zeros(), pitch, F{0});
  }

  void restart(int64_t width) {
    width_ = width;
    slot_ = 0;
    first_block_ = true;
  }

  Step next() {
    if (slot_ == size_) {
      turn_rows_into_suffixes();
      slot_ = 0;
      first_block_ = false;
    }
    const int64_t slot = slot_++;
    return {slot == 0 ? zeros() : prefix(), prefix(), row(slot),
            first_block_ ? zeros() : row(slot + 1)};
  }

 private:
  F* row(int64_t slot) const { return rows_.data() + slot * pitch_; }
  F* zeros() const { return row(size_); }
  F* prefix() const { return row(size_ + 1); }

  void turn_rows_into_suffixes() const {
    const int64_t width = width_;
    for (int64_t slot = size_ - 2; slot > 0; --slot) {
      F *to = row(slot), *later = row(slot + 1);
      for (int64_t i = 0; i < width; i += kLanes<F>) store(to + i, load(to + i) + load(later + i));
    }
  }

  int64_t size_, pitch_;
  Buffer<F> rows_;
  int64_t width_ = 0, slot_ = 0;
  bool first_block_ = true;
};

}  // namespace lrn_bn::cpu
