// Batch norm's forward phases: statistics, then apply.
#include <optional>

#include "core/batch_norm_channel.h"
#include "cpu/moments_taker.h"
#include "cpu/norm_phases.h"

namespace lrn_bn::cpu {
namespace {

template <class T>
void take_moments(const MomentsArgs& args, Context& context) {
  const int64_t channels = args.extent.channels;
  const Tiling tiling(args.extent, sizeof(T), context);
  const ChannelTable<Compute<T>> shifts(kMean + 1, channels);
  const MomentsTaker<T> taker(tiling, shifts, args.x);
  for_each_share(context, tiling, /*passes=*/1, [&](const Share& share) { taker.take(share); });
  for (int64_t c = 0; c < channels; ++c) write_moments(args.row, channels, c, taker[c]);
}

template <class T>
void forward(const BatchNormArgs& args, Context& context) {
  using F = Compute<T>;
  const bool reduces = args.statistics == Statistics::kOfBatch, applies = args.y != nullptr;
  const bool only_applies = args.statistics == Statistics::kGiven && !args.reserve_mean.present();
  const Tiling tiling(args.extent, sizeof(T), context);
  const ChannelTable<F> table(kOffset + 1, args.extent.channels);
  const Destination<T> y(args.y, tiling.run(), context);
  std::optional<MomentsTaker<T>> taker;
  if (reduces) taker.emplace(tiling, table, args.x);
  for_each_share(context, tiling, reduces + applies, [&](const Share& share) {
    if (reduces) taker->take(share);
    share.for_channels(kCostOfAChannel, [&](Range channels) {
      for (int64_t c = channels.begin; c < channels.end; ++c) {
        const ChannelValues given = read_channel(args, c);
        set_normalizer(table, c,
                       only_applies
                           ? normalizer<F>(given, args.epsilon)
                           : finish_statistics<F>(args, c, given, read_running(args.running, c),
                                                  reduces ? (*taker)[c] : Moments{}));
        table[kLeak][c] = static_cast<F>(args.slopes.get_or(c, args.negative_slope));
      }
    });
    if (!applies) return;
    const auto apply_tile = [&](const Tile& tile) {
      write_output<T>({tiling, tile, table, y}, {args.activation, args.x, args.side_input, args.y});
      y.finish();
    };
    reduces ? share.for_tiles_backwards(apply_tile) : share.for_tiles(apply_tile);
  });
}

}  // namespace
}  // namespace lrn_bn::cpu

namespace lrn_bn::entries {

void moments(const MomentsArgs& args, Context& context) {
  with_float_type(args.dtype,
                  [&](auto element) { cpu::take_moments<decltype(element)>(args, context); });
}

void batch_norm(const BatchNormArgs& args, Context& context) {
  with_float_type(args.dtype,
                  [&](auto element) { cpu::forward<decltype(element)>(args, context); });
}

void batch_norm_prelu(const BatchNormArgs& args, Context& context) { batch_norm(args, context); }

void update_running_stats(const RunningStatsArgs& args, Context&) {
  if (args.batch_is_empty()) return;
  bool counts = args.always_counts();
  for (int64_t c = 0; !counts && c < args.channels; ++c) counts = args.takes(c);
  if (!counts) return;
  const double earlier_batches = args.earlier_batches();
  for (int64_t c = 0; c < args.channels; ++c) args.update(c, earlier_batches);
  args.running.batches.advance();
}

}  // namespace lrn_bn::entries
