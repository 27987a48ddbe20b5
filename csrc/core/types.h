// The element types and the view of a tensor that every kernel works on.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __CUDACC__
#define LRN_BN_HOST_DEVICE __host__ __device__ inline
#define LRN_BN_IN_KERNEL __device__ __forceinline__
#else
#define LRN_BN_HOST_DEVICE inline
#define LRN_BN_IN_KERNEL inline __attribute__((always_inline))
#endif

namespace lrn_bn {

enum class DType : int32_t {
  kFloat32,
  kFloat64,
  kFloat16,
  kBFloat16,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kUInt8,
  kUInt16,
  kUInt32,
  kUInt64,
};

// Any dense layout: element (o, c, i) lies at (o * channels + c) * inner + i.
struct Extent {
  int64_t outer;
  int64_t channels;
  int64_t inner;

  LRN_BN_HOST_DEVICE int64_t values_per_channel() const { return outer * inner; }
  LRN_BN_HOST_DEVICE int64_t size() const { return outer * channels * inner; }
};

struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

// The type that elements of T are computed in, and that their statistics have.
template <class T>
using Compute = std::conditional_t<std::is_same_v<T, double>, double, float>;

LRN_BN_HOST_DEVICE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
LRN_BN_HOST_DEVICE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

LRN_BN_HOST_DEVICE bool is_finite(double value) { return fabs(value) <= DBL_MAX; }

template <class To, class From>
LRN_BN_HOST_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// Calls visit(T{}) with the element type of a floating-point `dtype`.
template <class Visit>
void with_float_type(DType dtype, Visit&& visit) {
  switch (dtype) {
    case DType::kFloat64:
      return visit(double{});
    case DType::kFloat16:
      return visit(Float16{});
    case DType::kBFloat16:
      return visit(BFloat16{});
    default:
      return visit(float{});
  }
}

// Calls visit(X{}, T{}). X is the element type of x and dx, and T that of the other full-size
// tensors, which is float beside 16 bits if the call `widens`.
template <class Visit>
void with_float_types(DType dtype, bool widens, Visit&& visit) {
  with_float_type(dtype, [&](auto element) {
    widens ? visit(element, Compute<decltype(element)>{}) : visit(element, element);
  });
}

// As with_float_type, for every dtype, integers included.
template <class Visit>
void with_any_type(DType dtype, Visit&& visit) {
  switch (dtype) {
    case DType::kInt8:
      return visit(int8_t{});
    case DType::kInt16:
      return visit(int16_t{});
    case DType::kInt32:
      return visit(int32_t{});
    case DType::kInt64:
      return visit(int64_t{});
    case DType::kUInt8:
      return visit(uint8_t{});
    case DType::kUInt16:
      return visit(uint16_t{});
    case DType::kUInt32:
      return visit(uint32_t{});
    case DType::kUInt64:
      return visit(uint64_t{});
    default:
      return with_float_type(dtype, visit);
  }
}

}  // namespace lrn_bn
