// An output that may be written past the caches, which saves reading each of its lines first.
#pragma once

#include "core/kernels.h"
#include "cpu/simd/vec.h"

namespace lrn_bn::cpu {

// Only a register that fills a line gains: narrower ones, from several streams, overflow the
// write-combining buffers.
constexpr bool kCanBypassCaches = kRegisterBytes == 64;

inline void finish_bypassing_stores() {
#ifdef __AVX512F__
  _mm_sfence();
#endif
}

template <class T>
class Destination {
 public:
  Destination() = default;
  // The caller's vectors start afresh at every `run` of elements.
  Destination(void* data, int64_t run, const Context& context)
      : data_(static_cast<T*>(data)),
        line_bits_(may_bypass(run, context) ? kRegisterBytes - 1 : kNever) {}

  bool exists() const { return data_ != nullptr; }
  bool bypasses_caches() const { return kCanBypassCaches && line_bits_ != kNever; }

  LRN_BN_INLINE void store(Vec<Compute<T>> v, Place<FirstLanes> place) const {
    cpu::store(data_, v, place);
  }

  template <class WholeLanes>
  LRN_BN_INLINE void store(Vec<Compute<T>> v, Place<WholeLanes> place) const {
    T* const p = data_ + place.at;
    const bool bypasses = kCanBypassCaches && (reinterpret_cast<uintptr_t>(p) & line_bits_) == 0;
    if constexpr (sizeof(T) == 2) {
      const Halves halves = isa::narrow(v, T{});
      if (LRN_BN_UNLIKELY(bypasses)) return store_line(p, halves);
      prefetch(data_, place.later);
      store_register(&p->bits, halves);
    } else if (LRN_BN_UNLIKELY(bypasses)) {
      store_line(p, v.low);
      store_line(p + kRegisterLanes<T>, v.high);
    } else {
      cpu::store(data_, v, place);
    }
  }

  // Each thread calls this after its last store, or other threads may not see them.
  void finish() const {
    if (bypasses_caches()) finish_bypassing_stores();
  }

 private:
  static constexpr uintptr_t kNever = ~uintptr_t{0};

  static bool may_bypass(int64_t run, const Context& context) {
    return context.memory_access().bypasses_caches && run * sizeof(T) % kRegisterBytes == 0;
  }

  template <class Register>
  static LRN_BN_INLINE void store_line([[maybe_unused]] void* p, [[maybe_unused]] Register v) {
#ifdef __AVX512F__
    _mm512_stream_si512(static_cast<__m512i*>(p), (__m512i)v);
#endif
  }

  T* data_ = nullptr;
  uintptr_t line_bits_ = kNever;  // an address with none of these set is written past the caches
};

}  // namespace lrn_bn::cpu
