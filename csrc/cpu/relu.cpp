#include "cpu/runtime.h"
#include "cpu/simd/vec.h"

namespace lrn_bn::cpu {
namespace {

constexpr int64_t kBlock = 1024;  // threads split on cache lines

template <class T>
constexpr int64_t kAhead = kPrefetchBytes / sizeof(T);

template <class Body>
void for_each_range(Context& context, int64_t size, Body body) {
  parallel_for(context, ceil_div(size, kBlock), kBlock, [&](int64_t begin, int64_t end) {
    body(begin * kBlock, std::min(end * kBlock, size) - begin * kBlock);
  });
}

// The integer loops are left to the compiler to vectorise.
template <class T>
LRN_BN_HOT_LOOP void relu_range(const T* features, T* output, int64_t size, bool prefetches) {
  if constexpr (std::is_integral_v<T>) {
    for (int64_t i = 0; i < size; ++i) output[i] = std::max<T>(features[i], 0);
  } else {
    using F = Compute<T>;
    for_each_vector<F>(size, [=](int64_t i, auto lanes) {
      if (prefetches) prefetch_all(i + kAhead<T>, features, output);
      store(output + i, at_least<F>(load(features + i, lanes), 0), lanes);
    });
  }
}

template <class T>
LRN_BN_HOT_LOOP void relu_grad_range(const T* gradients, const T* features, T* output, int64_t size,
                                     bool prefetches) {
  if constexpr (std::is_integral_v<T>) {
    for (int64_t i = 0; i < size; ++i) output[i] = gradients[i] * static_cast<T>(features[i] > 0);
  } else {
    using F = Compute<T>;
    for_each_vector<F>(size, [=](int64_t i, auto lanes) {
      if (prefetches) prefetch_all(i + kAhead<T>, gradients, features, output);
      const Vec<F> positive = by_register(
          [](Reg<F> v) { return v > 0 ? splat<F>(1).low : Reg<F>{}; }, load(features + i, lanes));
      store(output + i, load(gradients + i, lanes) * positive, lanes);
    });
  }
}

}  // namespace
}  // namespace lrn_bn::cpu

namespace lrn_bn::entries {

using namespace cpu;

void relu(const ReluArgs& args, Context& context) {
  with_any_type(args.dtype, [&](auto element) {
    using T = decltype(element);
    for_each_range(context, args.size, [&](int64_t at, int64_t size) {
      relu_range(static_cast<const T*>(args.features) + at, static_cast<T*>(args.output) + at, size,
                 context.memory_access().prefetches);
    });
  });
}

void relu_grad(const ReluGradArgs& args, Context& context) {
  with_any_type(args.dtype, [&](auto element) {
    using T = decltype(element);
    for_each_range(context, args.size, [&](int64_t at, int64_t size) {
      relu_grad_range(static_cast<const T*>(args.gradients) + at,
                      static_cast<const T*>(args.features) + at, static_cast<T*>(args.output) + at,
                      size, context.memory_access().prefetches);
    });
  });
}

}  // namespace lrn_bn::entries
