// Batch norm's backward phases: gradient sums, then gradient apply.
#include "core/batch_norm_channel.h"
#include "cpu/norm_phases.h"

namespace lrn_bn::cpu {
namespace {

template <class T>
class Backward {
  using F = Compute<T>;

 public:
  Backward(const BatchNormGradArgs& args, const Context& context)
      : args_(args),
        tiling_(args.extent, sizeof(T), context),
        table_(kAllCoefficients, args.extent.channels),
        sums_(tiling_, args.slope_terms ? 3 : 2),
        dx_(args.dx, tiling_.run(), context) {}

  void run(Context& context) const {
    const int passes = args_.phases == GradPhases::kTraining ? 2 : 1;
    for_each_share(context, tiling_, passes, [&](const Share& share) {
      share.for_channels(kCostOfAChannel, [&](Range channels) {
        for (int64_t c = channels.begin; c < channels.end; ++c) {
          const ChannelValues given = read_channel(args_, c);
          set_normalizer(table_, c, normalizer<F>(given, args_.epsilon));
          table_[kFactor][c] = dx_factor<F>(args_, c, given);
          table_[kLeak][c] = static_cast<F>(args_.slopes.get_or(c, args_.negative_slope));
        }
      });
      if (args_.phases != GradPhases::kApplyGathered) {
        share.for_tiles([&](const Tile& tile) { sum(tile); });
      }
      if (args_.phases == GradPhases::kFrozen) return;
      share.for_channels(kCostOfAChannel + 2 * tiling_.slabs(),
                         [&](Range channels) { finish_sums(channels); });
      if (corrects_dx(args_.phases)) {
        share.for_tiles_backwards([&](const Tile& tile) { training_dx(tile); });
      }
    });
  }

 private:
  void sum(const Tile& tile) const {
    const Destination<T> dx = corrects_dx(args_.phases) ? Destination<T>{} : dx_;
    sum_gradients<T>({tiling_, tile, table_, dx}, tensors_of(args_), sums_, args_.slope_terms);
    dx.finish();
  }

  void finish_sums(Range channels) const {
    const auto [dz, dz_centered, of_slopes] =
        takes_sums(args_.phases) ? sums_.total(channels) : sums_.cleared(0, channels);
    for (int64_t c = channels.begin; c < channels.end; ++c) {
      const GradCorrection<F> correction =
          finish_grad_sums<F>(args_, c, read_channel(args_, c), {dz[c], dz_centered[c]});
      set_correction<F>(table_, c, correction, 1);
      if (args_.slope_terms) args_.slope_terms[c] = of_slopes[c];
    }
  }

  void training_dx(const Tile& tile) const {
    write_corrected_dx<T>({tiling_, tile, table_, dx_}, for_second_pass<T>(tensors_of(args_)));
    dx_.finish();
  }

  const BatchNormGradArgs& args_;
  Tiling tiling_;
  ChannelTable<F> table_;
  SlabSums sums_;
  Destination<T> dx_;
};

}  // namespace
}  // namespace lrn_bn::cpu

void lrn_bn::entries::batch_norm_grad(const BatchNormGradArgs& args, Context& context) {
  with_float_type(args.dtype, [&](auto element) {
    cpu::Backward<decltype(element)>(args, context).run(context);
  });
}

void lrn_bn::entries::batch_norm_prelu_grad(const BatchNormGradArgs& args, Context& context) {
  batch_norm_grad(args, context);
}
