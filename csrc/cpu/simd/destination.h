// An output that may be written past the caches, which saves reading each of its lines first.
#pragma once

#include <algorithm>

#include "core/kernels.h"
#include "cpu/simd/vec.h"

namespace lrn_bn::cpu {

// Only a register that fills a line gains: narrower ones, from several streams, overflow the
// write-combining buffers.
constexpr bool kCanBypassCaches = kRegisterBytes == 64;

template <class T>
class Destination {
 public:
  Destination() = default;
  // The caller's vectors start afresh at every `run` of the `size` elements.
  Destination(void* data, int64_t size, int64_t run, const Context& context)
      : data_(static_cast<T*>(data)),
        line_bits_(is_worth_bypassing(size, run, context) ? kRegisterBytes - 1 : kNever) {}

  bool exists() const { return data_ != nullptr; }
  bool bypasses_caches() const { return kCanBypassCaches && line_bits_ != kNever; }

  void prefetch(int64_t at) const {
    if (!bypasses_caches()) cpu::prefetch(data_, at);
  }

  LRN_BN_INLINE void store(int64_t at, Vec<Compute<T>> v, FirstLanes lanes) const {
    cpu::store(data_ + at, v, lanes);
  }

  LRN_BN_INLINE void store(int64_t at, Vec<Compute<T>> v, AllLanes = {}) const {
    T* const p = data_ + at;
    const bool bypasses = kCanBypassCaches && (reinterpret_cast<uintptr_t>(p) & line_bits_) == 0;
    if constexpr (sizeof(T) == 2) {
      const Halves halves = isa::narrow(v, T{});
      bypasses ? store_line(p, halves) : store_register(&p->bits, halves);
    } else if (bypasses) {
      store_line(p, v.low);
      store_line(p + kRegisterLanes<T>, v.high);
    } else {
      cpu::store(p, v);
    }
  }

  // Each thread calls this after its last store, or other threads may not see them.
  void finish() const {
#ifdef __AVX512F__
    if (bypasses_caches()) _mm_sfence();
#endif
  }

 private:
  static constexpr uintptr_t kNever = ~uintptr_t{0};

  // A smaller output would stay in the last cache, where the next op wants it. Each core has 4 MiB
  // of that to itself, and a few cores have 32 MiB between them, for inputs too.
  static bool is_worth_bypassing(int64_t size, int64_t run, const Context& context) {
    constexpr int64_t kMiB = 1 << 20;
    const int64_t least = std::max(12, 4 * context.threads()) * kMiB;
    return !context.prefetches() && size * int64_t{sizeof(T)} >= least &&
           run * sizeof(T) % kRegisterBytes == 0;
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
