// The vector operations that kernels are written in. Loads widen 16-bit elements to float, stores
// round them to nearest even, and at_least and at_most keep a NaN.
#pragma once

#if defined(__AVX512F__)
#include "cpu/simd/avx512.h"
#elif defined(__AVX2__)
#include "cpu/simd/avx2.h"
#else
#include "cpu/simd/portable.h"
#endif

namespace lrn_bn::cpu {

template <class F>
using LaneInt = std::conditional_t<sizeof(F) == 4, int32_t, int64_t>;

// Which lanes a load or store touches. A partial load fills the others with zeros.
struct AllLanes {};
struct FirstLanes {
  int count;  // at least one, and not all
};
// A whole vector that overlaps the one before: all lanes are loaded and stored, but only these
// count.
struct LastLanes : AllLanes {
  explicit LastLanes(int count) : count(count) {}
  int count;
};

// Applies `op` to the low registers and to the high ones.
template <class Op, class F, class... Rest>
LRN_BN_INLINE Vec<F> by_register(Op op, Vec<F> first, Rest... rest) {
  return {op(first.low, rest.low...), op(first.high, rest.high...)};
}

template <class F>
LRN_BN_INLINE Vec<F> splat(F value) {
  const Reg<F> all = value - Reg<F>{};  // unlike adding 0, this keeps -0 and is a plain broadcast
  return {all, all};
}

template <class F>
LRN_BN_INLINE Vec<F> operator+(Vec<F> a, Vec<F> b) {
  return {a.low + b.low, a.high + b.high};
}
template <class F>
LRN_BN_INLINE Vec<F> operator-(Vec<F> a, Vec<F> b) {
  return {a.low - b.low, a.high - b.high};
}
template <class F>
LRN_BN_INLINE Vec<F> operator*(Vec<F> a, Vec<F> b) {
  return {a.low * b.low, a.high * b.high};
}
template <class F>
LRN_BN_INLINE Vec<F> operator/(Vec<F> a, Vec<F> b) {
  return {a.low / b.low, a.high / b.high};
}
template <class F>
LRN_BN_INLINE Vec<F> operator-(Vec<F> v) {
  return {-v.low, -v.high};
}
template <class F>
LRN_BN_INLINE Vec<F> fma(Vec<F> a, Vec<F> b, Vec<F> c) {
  return {isa::fma(a.low, b.low, c.low), isa::fma(a.high, b.high, c.high)};
}
template <class F>
LRN_BN_INLINE Vec<F> sqrt(Vec<F> v) {
  return {isa::sqrt(v.low), isa::sqrt(v.high)};
}
template <class F>
LRN_BN_INLINE Vec<F> at_least(Vec<F> v, F low) {
  return {isa::at_least(v.low, splat(low).low), isa::at_least(v.high, splat(low).low)};
}
template <class F>
LRN_BN_INLINE Vec<F> at_most(Vec<F> v, F high) {
  return {isa::at_most(v.low, splat(high).low), isa::at_most(v.high, splat(high).low)};
}

// `v`, with zeros where `test` <= `limit`.
template <class F>
LRN_BN_INLINE Vec<F> zero_where_at_most(Vec<F> v, Vec<F> test, F limit) {
  return {isa::zero_where_at_most(v.low, test.low, splat(limit).low),
          isa::zero_where_at_most(v.high, test.high, splat(limit).low)};
}

template <class T>
LRN_BN_INLINE Reg<T> load_register(const T* p) {
  Reg<T> value;
  memcpy(&value, p, sizeof(value));
  return value;
}

template <class T>
LRN_BN_INLINE void store_register(T* p, Reg<T> value) {
  memcpy(p, &value, sizeof(value));
}

template <class T>
LRN_BN_INLINE Vec<Compute<T>> load(const T* p, AllLanes = {}) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return isa::load_widened(p);
  } else if constexpr (sizeof(T) == 2) {
    return isa::widen(load_register(&p->bits), T{});
  } else {
    return {load_register(p), load_register(p + kRegisterLanes<T>)};
  }
}

template <class T>
LRN_BN_INLINE Vec<Compute<T>> load(const T* p, FirstLanes lanes) {
  if constexpr (sizeof(T) == 2) {
    return isa::widen(isa::load_first(&p->bits, lanes.count), T{});
  } else {
    return isa::load_first(p, lanes.count);
  }
}

template <class T>
LRN_BN_INLINE void store(T* p, Vec<Compute<T>> v, AllLanes = {}) {
  if constexpr (sizeof(T) == 2) {
    store_register(&p->bits, isa::narrow(v, T{}));
  } else {
    store_register(p, v.low);
    store_register(p + kRegisterLanes<T>, v.high);
  }
}

template <class T>
LRN_BN_INLINE void store(T* p, Vec<Compute<T>> v, FirstLanes lanes) {
  if constexpr (sizeof(T) == 2) {
    isa::store_first(&p->bits, isa::narrow(v, T{}), lanes.count);
  } else {
    isa::store_first(p, v, lanes.count);
  }
}

// `v` in the given lanes and `rest` in the others.
template <class F>
LRN_BN_INLINE Vec<F> keep(Vec<F> v, AllLanes, F = 0) {
  return v;
}

// `first` in the first `count` lanes, and `rest` in the others.
template <class F>
LRN_BN_INLINE Vec<F> splice(Vec<F> first, LaneInt<F> count, Vec<F> rest) {
  static constexpr LaneInt<F> kIndices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const auto index = load_register(kIndices);
  return {index < count ? first.low : rest.low,
          index < count - kRegisterLanes<F> ? first.high : rest.high};
}

template <class F>
LRN_BN_INLINE Vec<F> keep(Vec<F> v, FirstLanes lanes, F rest = 0) {
  return splice(v, lanes.count, splat(rest));
}

template <class F>
LRN_BN_INLINE Vec<F> keep(Vec<F> v, LastLanes lanes) {
  return splice(Vec<F>{}, kLanes<F> - lanes.count, v);
}

// Adds the lanes pairwise, halving the register each time.
template <class F, class R>
LRN_BN_INLINE F sum_register(R v) {
  if constexpr (sizeof(R) == 2 * sizeof(F)) {
    return v[0] + v[1];
  } else {
    typedef F Half __attribute__((vector_size(sizeof(R) / 2)));
    Half halves[2];
    memcpy(halves, &v, sizeof(v));
    return sum_register<F>(halves[0] + halves[1]);
  }
}

template <class F>
LRN_BN_INLINE F sum_lanes(Vec<F> v) {
  return sum_register<F>(v.low + v.high);
}

// Calls body(index, lanes) for each vector of F in [0, size).
template <class F, class Body>
LRN_BN_INLINE void for_each_vector(int64_t size, Body&& body) {
  const int64_t whole = size & -kLanes<F>;
  for (int64_t i = 0; i < whole; i += kLanes<F>) body(i, AllLanes{});
  if (whole < size) body(whole, FirstLanes{static_cast<int>(size - whole)});
}

// How far ahead a loop fetches. Outputs too: a store that misses waits longer than a prefetch.
constexpr int64_t kPrefetchBytes = 2048;

// Fetches the vector at `index`, which may lie outside the tensor.
template <class T>
LRN_BN_INLINE void prefetch(const T* base, int64_t index) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(base) + index * sizeof(T);
  __builtin_prefetch(reinterpret_cast<const void*>(address));
  if constexpr (kLanes<Compute<T>> * sizeof(T) > 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(address + 64));
  }
  asm volatile("");  // or GCC drops calls to a function that only prefetches, as having no effect
}

// A vector of a tensor, and the one that a loop will come to a little later.
template <class Lanes>
struct Place {
  int64_t at;
  int64_t later;
  Lanes lanes;
};

template <class T, class Lanes>
LRN_BN_INLINE Vec<Compute<T>> load(const T* base, Place<Lanes> place) {
  prefetch(base, place.later);
  return load(base + place.at, place.lanes);
}

template <class T, class Lanes>
LRN_BN_INLINE void store(T* base, Vec<Compute<T>> v, Place<Lanes> place) {
  prefetch(base, place.later);
  store(base + place.at, v, place.lanes);
}

template <class... Pointers>
LRN_BN_INLINE void prefetch_all(int64_t index, Pointers... bases) {
  (prefetch(bases, index), ...);
}

}  // namespace lrn_bn::cpu
