// Sixteen bytes of elements in registers, and how they get there and back.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "cuda/launch.cuh"

namespace lrn_bn::cuda {

template <class T>
constexpr int kPackSize = 16 / sizeof(T);

// Stands for float in a call that widens, where x and dx have 16-bit elements X. A pack of x then
// fills only its first eight bytes.
template <class X>
struct Widened {
  float value;
};

template <class T>
struct TypeOfX {
  using Type = T;
};

template <class X>
struct TypeOfX<Widened<X>> {
  using Type = X;
};

template <class T>
using ElementOfX = typename TypeOfX<T>::Type;

template <class T>
constexpr bool kIsWidened = !std::is_same_v<T, ElementOfX<T>>;

// Narrow elements stay in 32-bit words until used, or each would take a register of its own.
template <class T, int N = kPackSize<T>>
struct alignas(N * sizeof(T)) Pack {
  static constexpr int kPerWord = sizeof(T) < 4 && N > 1 ? 4 / sizeof(T) : 1;
  using Bits = std::conditional_t<sizeof(T) == 1, uint8_t, uint16_t>;

  std::conditional_t<kPerWord == 1, T, uint32_t> words[N / kPerWord];

  LRN_BN_DEVICE T operator[](int lane) const {
    if constexpr (kPerWord == 1) {
      return words[lane];
    } else {
      return bit_cast<T>(static_cast<Bits>(words[lane / kPerWord] >> shift(lane)));
    }
  }

  // The lane must still be zero.
  LRN_BN_DEVICE void fill(int lane, T value) {
    if constexpr (kPerWord == 1) {
      words[lane] = value;
    } else {
      words[lane / kPerWord] |= uint32_t{bit_cast<Bits>(value)} << shift(lane);
    }
  }

  static LRN_BN_DEVICE int shift(int lane) { return lane % kPerWord * (32 / kPerWord); }
};

LRN_BN_DEVICE float widen(float value) { return value; }
LRN_BN_DEVICE double widen(double value) { return value; }
LRN_BN_DEVICE float widen(BFloat16 value) { return to_float(value); }
LRN_BN_DEVICE float widen(Float16 value) { return __half2float(__ushort_as_half(value.bits)); }

template <class X>
LRN_BN_DEVICE float widen(Widened<X> element) {
  return element.value;
}

template <class T>
struct PackOfX {
  Pack<ElementOfX<T>, kPackSize<T>> lanes;
  uint32_t unused[2];
};

template <class T>
LRN_BN_DEVICE Compute<T> lane_of_x(const Pack<T>& x, int lane) {
  if constexpr (kIsWidened<T>) {
    return widen(bit_cast<PackOfX<T>>(x).lanes[lane]);
  } else {
    return widen(x[lane]);
  }
}

// Two values rounded in one instruction, the first in the low half.
template <class T>
LRN_BN_DEVICE uint32_t narrow_pair(float low, float high) {
  if constexpr (std::is_same_v<T, Float16>) {
    return bit_cast<uint32_t>(__floats2half2_rn(low, high));
  } else {
    return bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
  }
}

template <class T>
LRN_BN_DEVICE T narrow(Compute<T> value) {
  if constexpr (sizeof(T) == 2) {
    return {static_cast<uint16_t>(narrow_pair<T>(value, 0))};
  } else {
    return T{value};
  }
}

template <class T, int N>
LRN_BN_DEVICE Pack<T, N> narrow(const Compute<T> (&values)[N]) {
  Pack<T, N> pack;
#pragma unroll
  for (int word = 0; word < N / pack.kPerWord; ++word) {
    if constexpr (Pack<T, N>::kPerWord == 1) {
      pack.words[word] = narrow<T>(values[word]);
    } else {
      pack.words[word] = narrow_pair<T>(values[2 * word], values[2 * word + 1]);
    }
  }
  return pack;
}

LRN_BN_HOST_DEVICE bool is_aligned(const void* data, size_t bytes = 16) {
  return reinterpret_cast<uintptr_t>(data) % bytes == 0;
}

template <int N, class T>
LRN_BN_DEVICE Pack<T, N> load_aligned(const T* data) {
  return *reinterpret_cast<const Pack<T, N>*>(data);
}

template <class T, int N>
LRN_BN_DEVICE void store_aligned(T* data, const Pack<T, N>& pack) {
  *reinterpret_cast<Pack<T, N>*>(data) = pack;
}

// Where a pack lies in a tensor, and which of its lanes are this thread's business. The offset is
// a multiple of the pack size; a spot with no lanes has offset 0, so that it is safe to load.
struct Spot {
  int64_t offset;
  unsigned lanes;

  LRN_BN_DEVICE bool has(int lane) const { return (lanes >> lane & 1) != 0; }
  LRN_BN_DEVICE Spot after(int64_t elements) const { return {elements + offset, lanes}; }
};

template <class T>
constexpr unsigned kAllLanes = (1u << kPackSize<T>)-1;

// Zeroes the lanes that are not the spot's. Few packs have any, so this is a branch.
template <class T, class F>
LRN_BN_DEVICE void zero_outside(const Spot& spot, F (&values)[kPackSize<T>]) {
  if (spot.lanes == kAllLanes<T>) return;
#pragma unroll
  for (int lane = 0; lane < kPackSize<T>; ++lane) values[lane] = spot.has(lane) ? values[lane] : 0;
}

// Whether 0 <= index < size, in one comparison.
template <class Index>
LRN_BN_DEVICE bool within(Index index, Index size) {
  return std::make_unsigned_t<Index>(index) < std::make_unsigned_t<Index>(size);
}

// The pack at `offset`, as far as it lies in [0, end).
template <class T>
LRN_BN_DEVICE Spot spot_before(int64_t offset, int64_t end) {
  if (!within(offset, end)) return {0, 0};
  return {offset, (1u << smaller<int64_t>(end - offset, kPackSize<T>)) - 1};
}

// The equally shaped tensors that a kernel reads. All but the first may be null, and read as zero.
template <class T, int kTensors>
struct Inputs {
  static constexpr int kX = kTensors == 3 ? 1 : 0;  // of a norm's: it comes after dy

  const T* data[kTensors];
  int64_t last_whole_pack;  // the last offset for a 16-byte load; negative for a misaligned view

  bool are_whole_packs() const {
    return last_whole_pack >= 0 && last_whole_pack % kPackSize<T> == 0;
  }

  template <int kSpots>
  LRN_BN_DEVICE bool can_load_whole(const Spot (&spots)[kSpots]) const {
    bool whole = true;
#pragma unroll
    for (int i = 0; i < kSpots; ++i) whole &= spots[i].offset <= last_whole_pack;
    return whole;
  }

  // Each of these issues every load before any is used. Lanes outside a spot hold anything.
  template <int kSpots>
  LRN_BN_DEVICE void load_whole(const Spot (&spots)[kSpots],
                                Pack<T> (&packs)[kSpots][kTensors]) const {
    load_each(spots, packs,
              [](const auto* from, const Spot&) { return load_aligned<kPackSize<T>>(from); });
  }

  // A warp still reads one contiguous range, which L1 fetches once.
  template <int kSpots>
  LRN_BN_DEVICE void load_by_lane(const Spot (&spots)[kSpots],
                                  Pack<T> (&packs)[kSpots][kTensors]) const {
    load_each(spots, packs, [](const auto* from, const Spot& spot) {
      decltype(load_aligned<kPackSize<T>>(from)) pack = {};
#pragma unroll
      for (int lane = 0; lane < kPackSize<T>; ++lane) {
        if (spot.has(lane)) pack.fill(lane, from[lane]);
      }
      return pack;
    });
  }

  template <int kSpots>
  LRN_BN_DEVICE void load(const Spot (&spots)[kSpots], Pack<T> (&packs)[kSpots][kTensors]) const {
    if (can_load_whole(spots)) {
      load_whole(spots, packs);
    } else {
      load_by_lane(spots, packs);
    }
  }

  template <int kSpots, class Load>
  LRN_BN_DEVICE void load_each(const Spot (&spots)[kSpots], Pack<T> (&packs)[kSpots][kTensors],
                               Load load_one) const {
#pragma unroll
    for (int tensor = 0; tensor < kTensors; ++tensor) {
      const bool present = tensor == 0 || data[tensor] != nullptr;
#pragma unroll
      for (int i = 0; i < kSpots; ++i) packs[i][tensor] = {};
      if (!present) continue;
#pragma unroll
      for (int i = 0; i < kSpots; ++i) {
        if constexpr (kIsWidened<T>) {
          if (tensor == kX) {
            const auto* const x = reinterpret_cast<const ElementOfX<T>*>(data[tensor]);
            packs[i][tensor] =
                bit_cast<Pack<T>>(PackOfX<T>{load_one(x + spots[i].offset, spots[i]), {}});
            continue;
          }
        }
        packs[i][tensor] = load_one(data[tensor] + spots[i].offset, spots[i]);
      }
    }
  }
};

template <class T, class... Pointers>
Inputs<T, sizeof...(Pointers)> make_inputs(int64_t size, Pointers... data) {
  return {{static_cast<const T*>(data)...}, (is_aligned(data) && ...) ? size - kPackSize<T> : -1};
}

template <class T, int N>
LRN_BN_DEVICE void store(T* data, const Spot& spot, const Pack<T, N>& pack) {
  T* to = data + spot.offset;
  if (spot.lanes == (1u << N) - 1 && is_aligned(data, sizeof(pack))) {
    store_aligned(to, pack);
  } else if (spot.lanes != 0) {
#pragma unroll
    for (int lane = 0; lane < N; ++lane) {
      if (spot.has(lane)) to[lane] = pack[lane];
    }
  }
}

}  // namespace lrn_bn::cuda
