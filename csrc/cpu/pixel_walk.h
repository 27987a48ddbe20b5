// Walks over a tile of whole pixels in either layout, so that each pass over them is written once.
//
// A tile's values are staged in a buffer, which stays in cache for its later passes: in channels
// first, the tensor's own rows may all fall into a few of the cache's sets. The cuts depend on the
// shape alone.
//
// sweep<kPixelSums, kChannelSums>(tile, sums, visit) calls visit(spot, of_pixel, of_channel) for
// each vector, which adds its terms to those two arrays of vectors.
#pragma once

#include "cpu/channel_tables.h"
#include "cpu/simd/vec.h"

namespace lrn_bn::cpu {

struct PixelTile {
  int64_t first;  // element
  int64_t pixels;
};

template <class F>
struct SweepSums {
  F* of_pixels[2];         // are set
  double* of_channels[2];  // are added to
};

// Vectors run across the channels of one pixel.
template <class F>
class RowWalk {
 public:
  template <class Lanes>
  struct Spot : Place<Lanes> {
    int64_t slot;  // in the buffer
    int64_t pixel, channel;

    LRN_BN_INLINE Vec<F> of_pixel(const F* values) const { return splat(values[pixel]); }
    LRN_BN_INLINE Vec<F> of_channel(const F* values) const { return load(values + channel); }
  };

  RowWalk(const Extent& extent, int64_t ahead)
      : rows_(extent.outer),
        channels_(extent.channels),
        pitch_(round_up(channels_, kLanes<F>)),
        height_(std::min(std::clamp<int64_t>(kTileSize / pitch_, 8, 64), rows_)),
        ahead_(ahead) {}

  int64_t tiles() const { return ceil_div(rows_, height_); }
  int64_t most_pixels() const { return height_; }
  int64_t buffer_size() const { return height_ * pitch_; }
  int64_t scratch_size() const { return 2 * pitch_; }
  int64_t pixel_stride() const { return channels_; }
  int64_t run() const { return channels_; }

  PixelTile tile(int64_t index) const {
    return {index * height_ * channels_, std::min(height_, rows_ - index * height_)};
  }

  template <int kPixelSums, int kChannelSums, class Visit>
  LRN_BN_HOT_LOOP void sweep(PixelTile tile, SweepSums<F> sums, F* scratch,
                             Visit shared_visit) const {
    const Visit visit = shared_visit;  // the loop's stores cannot change a local copy
    const int64_t channels = channels_, pitch = pitch_, ahead = ahead_;
    std::fill_n(scratch, kChannelSums * pitch, F{0});
    for (int64_t pixel = 0; pixel < tile.pixels; ++pixel) {
      Vec<F> of_pixel[2] = {};
      for_each_vector<F>(channels, [&](int64_t c, auto lanes) {
        const int64_t at = tile.first + pixel * channels + c;
        Vec<F> of_channel[2] = {};
#pragma GCC unroll 2
        for (int s = 0; s < kChannelSums; ++s) of_channel[s] = load(scratch + s * pitch + c);
        visit(Spot<decltype(lanes)>{{at, at + ahead, lanes}, pixel * pitch + c, pixel, c}, of_pixel,
              of_channel);
#pragma GCC unroll 2
        for (int s = 0; s < kChannelSums; ++s) store(scratch + s * pitch + c, of_channel[s]);
      });
#pragma GCC unroll 2
      for (int s = 0; s < kPixelSums; ++s) sums.of_pixels[s][pixel] = sum_lanes(of_pixel[s]);
    }
    for (int s = 0; s < kChannelSums; ++s) {
      for (int64_t c = 0; c < channels; ++c) sums.of_channels[s][c] += scratch[s * pitch + c];
    }
  }

 private:
  static constexpr int64_t kTileSize = 4096;

  int64_t rows_, channels_, pitch_, height_, ahead_;
};

// Vectors run along a strip of each plane in turn.
template <class F>
class StripWalk {
 public:
  template <class Lanes>
  struct Spot : Place<Lanes> {
    int64_t slot;
    int64_t pixel, channel;

    LRN_BN_INLINE Vec<F> of_pixel(const F* values) const { return load(values + pixel); }
    LRN_BN_INLINE Vec<F> of_channel(const F* values) const { return splat(values[channel]); }
  };

  StripWalk(const Extent& extent, int64_t ahead) : extent_(extent) {
    const int64_t widest = std::clamp<int64_t>(kTileSize / extent.channels, 64, 512);
    width_ = round_up(ceil_div(extent.inner, ceil_div(extent.inner, widest)), kLanes<F>);
    strips_ = ceil_div(extent.inner, width_);
    planes_ahead_ = std::min(ceil_div(ahead, width_), extent.channels);
  }

  int64_t tiles() const { return extent_.outer * strips_; }
  int64_t most_pixels() const { return width_; }
  int64_t buffer_size() const { return width_ * extent_.channels; }
  int64_t scratch_size() const { return 2 * width_; }
  int64_t pixel_stride() const { return 1; }
  int64_t run() const { return extent_.inner; }

  PixelTile tile(int64_t index) const {
    const int64_t begin = index % strips_ * width_;
    return {index / strips_ * extent_.channels * extent_.inner + begin,
            std::min(width_, extent_.inner - begin)};
  }

  template <int kPixelSums, int kChannelSums, class Visit>
  LRN_BN_HOT_LOOP void sweep(PixelTile tile, SweepSums<F> sums, F* scratch,
                             Visit shared_visit) const {
    const Visit visit = shared_visit;
    const int64_t channels = extent_.channels, inner = extent_.inner, width = width_;
    // Past the last plane comes the next strip, or the next sample.
    const int64_t near = planes_ahead_ * inner, turn = channels - planes_ahead_;
    const int64_t far = strips_ == 1 ? near : near - channels * inner + width;
    for (int s = 0; s < kPixelSums; ++s) std::fill_n(sums.of_pixels[s], width, F{0});
    // The statistics do so little for each value that they take a few planes to each load of a sum.
    constexpr int64_t kPlanes = kPixelSums > 0 && kChannelSums == 0 ? 4 : 1;
    for (int64_t first = 0; first < channels; first += kTermsInBlock) {
      std::fill_n(scratch, kPixelSums * width, F{0});
      for (int64_t c = first; c < std::min(first + kTermsInBlock, channels); c += kPlanes) {
        const int64_t ahead = c < turn ? near : far;
        Vec<F> of_channel[2] = {};
        for_each_vector<F>(tile.pixels, [&](int64_t pixel, auto lanes) {
          Vec<F> of_pixel[2] = {};
#pragma GCC unroll 2
          for (int s = 0; s < kPixelSums; ++s) of_pixel[s] = load(scratch + s * width + pixel);
#pragma GCC unroll 4
          for (int step = 0; step < kPlanes; ++step) {
            const int64_t plane = c + step, at = tile.first + plane * inner + pixel;
            if (step > 0 && plane == channels) break;
            visit(
                Spot<decltype(lanes)>{{at, at + ahead, lanes}, plane * width + pixel, pixel, plane},
                of_pixel, of_channel);
          }
#pragma GCC unroll 2
          for (int s = 0; s < kPixelSums; ++s) store(scratch + s * width + pixel, of_pixel[s]);
        });
#pragma GCC unroll 2
        for (int s = 0; s < kChannelSums; ++s) sums.of_channels[s][c] += sum_lanes(of_channel[s]);
      }
      for (int s = 0; s < kPixelSums; ++s) {
        for (int64_t i = 0; i < width; i += kLanes<F>) {
          store(sums.of_pixels[s] + i, load(sums.of_pixels[s] + i) + load(scratch + s * width + i));
        }
      }
    }
  }

 private:
  static constexpr int64_t kTileSize = 81920;
  static constexpr int64_t kTermsInBlock = 64;  // bounds the rounding error of a sum

  Extent extent_;
  int64_t width_, strips_, planes_ahead_;
};

}  // namespace lrn_bn::cpu
