// Division by a number that the host knows. A GPU has no instruction for it, and takes about
// twenty.
#pragma once

#include "cuda/launch.cuh"

namespace lrn_bn::cuda {

// Granlund and Montgomery's method, for a divisor from 1 to 2^31 and any 32-bit dividend.
class Divisor {
 public:
  explicit Divisor(int64_t value) : value_(static_cast<unsigned>(value)) {
    if (value > int64_t{1} << 31) throw std::runtime_error("tensor too large for a CUDA grid");
    while (int64_t{1} << shift_ < value) ++shift_;
    multiplier_ = static_cast<unsigned>((((int64_t{1} << shift_) - value) << 32) / value + 1);
  }

  LRN_BN_HOST_DEVICE unsigned value() const { return value_; }

  LRN_BN_DEVICE unsigned quotient(unsigned n) const {
    return static_cast<unsigned>(((uint64_t{n} * multiplier_ >> 32) + n) >> shift_);
  }

  LRN_BN_DEVICE unsigned remainder(unsigned n) const { return n - quotient(n) * value_; }

 private:
  unsigned value_;
  unsigned multiplier_;
  int shift_ = 0;
};

}  // namespace lrn_bn::cuda
