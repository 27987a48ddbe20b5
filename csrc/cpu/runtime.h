// Threads and working memory for the CPU kernels.
#pragma once

#include <algorithm>
#include <memory>

#include "core/kernels.h"

namespace lrn_bn::cpu {

template <class T>
Compute<T> widen(T element) {
  if constexpr (sizeof(T) == 2) {
    return to_float(element);
  } else {
    return element;
  }
}

struct Range {
  int64_t begin;
  int64_t end;

  int64_t size() const { return end - begin; }
};

// Some of `parts` near-equal pieces of [0, size), cut at multiples of `unit`.
inline Range piece(int64_t size, int64_t parts, Range which, int64_t unit = 1) {
  const int64_t units = size / unit;
  const auto cut = [&](int64_t i) { return i == parts ? size : units * i / parts * unit; };
  return {cut(which.begin), cut(which.end)};
}

// Powers of two divide evenly between the usual numbers of threads.
inline int64_t power_of_two_at_most(int64_t n) {
  int64_t power = 1;
  while (2 * power <= n) power *= 2;
  return power;
}

// Below this many elements, waking another thread costs more than it saves.
constexpr int64_t kElementsPerThread = 16384;

// Calls body(begin, end) on ranges that cover [0, count) tasks of about `task_elements` each.
template <class Body>
void parallel_for(const Context& context, int64_t count, int64_t task_elements, Body body) {
  const int64_t grain = ceil_div(kElementsPerThread, std::max<int64_t>(task_elements, 1));
  if (count < 2 * grain) return body(int64_t{0}, count);
  const Context::Task task = [](int64_t begin, int64_t end, void* closure) {
    (*static_cast<Body*>(closure))(begin, end);
  };
  context.parallel_for(count, grain, task, &body);
}

// Uninitialised values that start on a cache line.
template <class T>
class Buffer {
 public:
  // Aligned by hand: an aligned `new` misses the allocator's quick path, which shows on tiny
  // inputs.
  explicit Buffer(int64_t size)
      : bytes_(new char[size * sizeof(T) + kLine - 1]),
        data_(reinterpret_cast<T*>(round_up(reinterpret_cast<intptr_t>(bytes_.get()), kLine))) {}

  T* data() const { return data_; }
  T& operator[](int64_t index) const { return data_[index]; }

 private:
  static constexpr int64_t kLine = 64;
  std::unique_ptr<char[]> bytes_;
  T* data_;
};

}  // namespace lrn_bn::cpu
