// LRN with a narrow window on channels-first data.
//
// A thread takes a pack of adjacent pixels through a segment of the channels, with the window in
// registers, so a warp reads and writes contiguous runs of each plane. Where planes do not start
// on a pack boundary, a thread takes one pixel and makes up for it with more loads in flight.
#pragma once

#include "cuda/lrn_math.cuh"

namespace lrn_bn::cuda {

constexpr int kColumnBlock = 64;

template <class T, int kPixels, int kRadius, LrnInputs kInputs>
struct ColumnTiling {
  static constexpr bool kGrad = kInputs != LrnInputs::kX;
  // How far the output trails the x just read.
  static constexpr int kLag = kGrad ? 2 * kRadius : kRadius;
  // Channels loaded at a time.
  static constexpr int kBatch = kPixels > 1 ? 4 : kGrad ? 8 : 20;
  // Blocks that a multiprocessor holds, at the least. Eight pixels' gradients take many registers.
  static constexpr int kResident = kPixels == 1 && kRadius <= 2 ? 16
                                   : kPixels < 8 || !kGrad      ? 8
                                   : kInputs == LrnInputs::kXDy ? 6
                                                                : 4;
};

// The last kLength values of one pixel, oldest first. Unrolling turns the moves into renaming.
template <int kLength>
struct History {
  float values[kLength];

  LRN_BN_DEVICE void push(float value) {
#pragma unroll
    for (int i = 1; i < kLength; ++i) values[i - 1] = values[i];
    values[kLength - 1] = value;
  }

  // The sum of the values or their squares, from `before` the middle one to `after` it.
  template <bool kSquares>
  LRN_BN_DEVICE float window_sum(int before, int after) const {
    const float* middle = values + kLength / 2;
    const auto add = [](float sum, float v) { return kSquares ? fma(v, v, sum) : sum + v; };
    float sum = kSquares ? *middle * *middle : *middle;
#pragma unroll
    for (int d = 1; d <= kLength / 2; ++d) {
      if (d <= before) sum = add(sum, middle[-d]);
      if (d <= after) sum = add(sum, middle[d]);
    }
    return sum;
  }
};

// One pixel's pipeline. Channels that do not exist go in as zeros.
template <int kRadius>
struct ColumnState {
  History<2 * kRadius + 1> x;
  History<2 * kRadius + 1> spread;
  History<kRadius + 1> direct;

  // Takes x of channel c, and dy and y of c - kRadius. Returns y of c - kRadius, or dx of
  // c - 2 kRadius.
  template <LrnInputs kInputs, class T>
  LRN_BN_DEVICE float advance(const LrnJob<T>& job, float next_x, float dy, float y) {
    const int before = job.before, after = job.after;
    x.push(next_x);
    const float norm = job.math.norm(x.template window_sum<true>(before, after));
    const float power = job.math.quick_power(norm);
    if constexpr (kInputs != LrnInputs::kX) {
      direct.push(dy * power);
      const float product = kInputs == LrnInputs::kXDyY ? dy * y : dy * power * x.values[kRadius];
      spread.push(product * approximate_reciprocal(norm));
      return job.math.dx(direct.values[0], x.values[0],
                         spread.template window_sum<false>(after, before));
    } else {
      return x.values[kRadius] * power;
    }
  }
};

// Hides how a pointer was computed. Otherwise the compiler folds that 64-bit arithmetic into every
// access, at several times the cost of adding a 32-bit offset.
template <class T>
LRN_BN_DEVICE T* opaque(T* pointer) {
#ifdef __CUDA_ARCH__
  asm("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
#endif
  return pointer;
}

// Loads a column's channels from the one at offset `first` on, as far as they are in [0, end).
template <class T, int kPixels, int kBatch>
LRN_BN_DEVICE void load_channels(const T* column, int inner, int first, int end,
                                 Pack<T, kPixels> (&packs)[kBatch]) {
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    const unsigned offset = first + i * inner;
    packs[i] = {};
    if (offset < static_cast<unsigned>(end)) packs[i] = load_aligned<kPixels>(column + offset);
  }
}

// Within a column, channels are known by their 32-bit offsets, which keeps addressing cheap.
template <class T, int kPixels, int kRadius, LrnInputs kInputs>
__global__ void __launch_bounds__(kColumnBlock,
                                  ColumnTiling<T, kPixels, kRadius, kInputs>::kResident)
    lrn_columns_kernel(LrnJob<T> job, int segments, int segment_length) {
  using Tiling = ColumnTiling<T, kPixels, kRadius, kInputs>;
  constexpr int kBatch = Tiling::kBatch;
  constexpr bool kGrad = Tiling::kGrad, kReadsY = kInputs == LrnInputs::kXDyY;
  const int64_t pixel = (int64_t{blockIdx.x / segments} * kColumnBlock + threadIdx.x) * kPixels;
  if (pixel >= job.extent.values_per_channel()) return;
  const int64_t column = pixel_offset(job.extent, pixel);
  const int inner = job.extent.inner, channels = job.extent.channels;
  const int first_channel = blockIdx.x % segments * segment_length;
  const int begin = first_channel * inner;
  const int end = smaller(first_channel + segment_length, channels) * inner;
  const int lag = Tiling::kLag * inner, radius = kRadius * inner;
  const int x_end = smaller(end + lag, channels * inner);
  const int dy_end = smaller(end + radius, channels * inner);
  const T* const x_column = opaque(job.x + column);
  const T* const dy_column = kGrad ? opaque(job.dy + column) : nullptr;
  const T* const y_column = kReadsY ? opaque(job.y + column) : nullptr;
  T* const output = opaque(job.output + column + begin);
  ColumnState<kRadius> states[kPixels] = {};
#pragma unroll 1
  for (int first = larger(begin - lag, 0); first < end + lag; first += kBatch * inner) {
    Pack<T, kPixels> x[kBatch], dy[kBatch] = {}, y[kBatch] = {};
    load_channels(x_column, inner, first, x_end, x);
    if constexpr (kGrad) {
      load_channels(dy_column, inner, first - radius, dy_end, dy);
      if constexpr (kReadsY) load_channels(y_column, inner, first - radius, dy_end, y);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (i % 4 == 0 && i > 0 && first + i * inner >= end + lag) return;
      float results[kPixels];
#pragma unroll
      for (int p = 0; p < kPixels; ++p) {
        results[p] = states[p].template advance<kInputs>(job, widen(x[i][p]), widen(dy[i][p]),
                                                         widen(y[i][p]));
      }
      const unsigned offset = first - lag - begin + i * inner;
      if (offset < static_cast<unsigned>(end - begin))
        store_aligned(output + offset, narrow<T>(results));
    }
  }
}

template <int kPixels, int kRadius, LrnInputs kInputs, class T>
void launch_column_segments(const LrnJob<T>& job, Context& context) {
  using Tiling = ColumnTiling<T, kPixels, kRadius, kInputs>;
  constexpr int64_t kOverlap = 2 * Tiling::kLag;
  constexpr int64_t kMostSegments = 64;
  const int64_t wave = Tiling::kResident * multiprocessors(), channels = job.extent.channels;
  const int64_t blocks = ceil_div(job.extent.values_per_channel(), kColumnBlock * kPixels);
  // Segments read their ends twice, so they are worth it only to fill a wave. Four blocks a
  // multiprocessor already keep the memory busy.
  const int64_t enough = 4 * multiprocessors();
  const auto time = [&](int64_t segments) {
    const int64_t last_wave = blocks * segments % wave;
    const int64_t idle = last_wave == 0 ? 0 : larger<int64_t>(enough - last_wave, 0);
    return (blocks * segments + idle) * (ceil_div(channels, segments) + kOverlap);
  };
  int64_t wanted = 1;
  for (int64_t more = 2; more <= smaller(channels / (2 * kOverlap), kMostSegments); ++more) {
    if (time(more) < time(wanted)) wanted = more;
  }
  const int64_t length = round_up(ceil_div(channels, wanted), 4);
  const int segments = static_cast<int>(ceil_div(channels, length));
  launch(lrn_columns_kernel<T, kPixels, kRadius, kInputs>, {blocks * segments, kColumnBlock},
         context, job, segments, static_cast<int>(length));
}

template <int kRadius, LrnInputs kInputs, class T>
void launch_lrn_columns(const LrnJob<T>& job, Context& context) {
  // A pack's windows of a larger radius would not fit in registers.
  if constexpr (kRadius <= 2) {
    if (job.extent.inner % kPackSize<T> == 0 && is_aligned(job.x) && is_aligned(job.dy) &&
        is_aligned(job.y) && is_aligned(job.output)) {
      return launch_column_segments<kPackSize<T>, kRadius, kInputs>(job, context);
    }
  }
  launch_column_segments<1, kRadius, kInputs>(job, context);
}

}  // namespace lrn_bn::cuda
