// Batch norm's backward phases: gradient sums, then gradient apply.
#include "cpu/activator.h"

namespace lrn_bn::cpu {
namespace {

// Reads dy, and takes it back through the activation.
template <class T, Activation kActivation>
struct GradReader {
  using V = Vec<Compute<T>>;
  static constexpr bool kMayReadY = output_tells_slope(kActivation, 0);

  const T* dy;
  const T* x;
  const T* third;  // y or the side input; may be null
  bool third_is_y;
  Activator<T, kActivation> activator;

  template <class Place>
  V centered(Place place, const V* coefficients) const {
    return load(x, place) - coefficients[kMean];
  }

  template <class Place>
  V dz(Place place, V centered, const V* coefficients) const {
    V z = fma(centered, coefficients[kGain], coefficients[kOffset]);
    if (LRN_BN_UNLIKELY(third != nullptr)) {
      const V other = load(third, place);
      z = kMayReadY && third_is_y ? other : z + other;
    }
    return activator.gradient(load(dy, place), z);
  }
};

// What needs no other element: dz, and inference's dx. Either may be null.
template <class T>
struct DirectOutputs {
  using V = Vec<Compute<T>>;

  T* dz;
  Destination<T> dx;

  template <class Place>
  void write(Place place, V gradient, const V* coefficients) const {
    if (dz != nullptr) store(dz, gradient, place);
    if (dx.exists()) dx.store(gradient * coefficients[kGain], place);
  }
};

// A frozen layer has no use for the sums, but is bound by memory with or without them.
template <class T, Activation kActivation>
struct SumsPass {
  using V = Vec<Compute<T>>;
  static constexpr int kCoefficients = kOffset + 1;
  static constexpr int kSums = 2;
  static constexpr int kStreams = streams_for<T>(2);

  GradReader<T, kActivation> read;
  DirectOutputs<T> outputs;
  bool writes;

  template <class Place>
  void operator()(Place place, const V* coefficients, V* sums) const {
    const V centered = read.centered(place, coefficients);
    const V dz = read.dz(place, centered, coefficients);
    if (LRN_BN_UNLIKELY(writes)) outputs.write(place, dz, coefficients);
    sums[0] = sums[0] + keep(dz, place.lanes);
    sums[1] = fma(keep(dz, place.lanes), keep(centered, place.lanes), sums[1]);
  }
};

template <class T, Activation kActivation>
struct TrainingDxPass {
  using V = Vec<Compute<T>>;
  static constexpr int kCoefficients = kAllCoefficients;
  static constexpr int kSums = 0;
  static constexpr int kStreams = streams_for<T>(2);

  GradReader<T, kActivation> read;
  Destination<T> dx;

  template <class Place>
  void operator()(Place place, const V* coefficients, V*) const {
    const V centered = read.centered(place, coefficients);
    const V dz = read.dz(place, centered, coefficients);
    const V corrected = fma(-centered, coefficients[kSlope], dz - coefficients[kMeanDz]);
    dx.store(corrected * coefficients[kGain], place);
  }
};

template <class T>
class Backward {
  using F = Compute<T>;

 public:
  Backward(const BatchNormGradArgs& args, const Context& context)
      : args_(args),
        tiling_(args.extent, sizeof(T), context),
        table_(kAllCoefficients, args.extent.channels),
        sums_(tiling_),
        dx_(args.dx, tiling_.run(), context) {}

  void run(Context& context) const {
    const int passes = args_.phases == GradPhases::kTraining ? 2 : 1;
    for_each_share(context, tiling_, passes, [&](const Share& share) {
      share.for_channels([&](Range channels) {
        for (int64_t c = channels.begin; c < channels.end; ++c) {
          set_normalizer(table_, c, given_normalizer<F>(args_, c));
        }
      });
      if (args_.phases != GradPhases::kApplyGathered) {
        share.for_tiles([&](const Tile& tile) { sum(tile); });
      }
      if (args_.phases == GradPhases::kFrozen) return;
      share.for_channels([&](Range channels) { finish_sums(channels); });
      if (corrects_dx(args_.phases)) {
        share.for_tiles_backwards([&](const Tile& tile) { training_dx(tile); });
      }
    });
  }

 private:
  template <Activation kActivation>
  GradReader<T, kActivation> reader(const void* dy) const {
    // Where x is not needed, the same lines are read twice in its place.
    return {static_cast<const T*>(dy),
            static_cast<const T*>(reads_x(args_) ? args_.x : dy),
            static_cast<const T*>(args_.y ? args_.y : args_.side_input),
            args_.y != nullptr,
            {nullptr, static_cast<F>(args_.negative_slope)}};
  }

  void sum(const Tile& tile) const {
    const DirectOutputs<T> outputs{static_cast<T*>(args_.dz),
                                   corrects_dx(args_.phases) ? Destination<T>{} : dx_};
    const bool writes = outputs.dz != nullptr || outputs.dx.exists();
    with_activation(args_.activation, [&](auto activation) {
      const SumsPass<T, activation()> pass{reader<activation()>(args_.dy), outputs, writes};
      walk(tiling_, tile, table_, pass, &sums_);
    });
    outputs.dx.finish();
  }

  void finish_sums(Range channels) const {
    const auto [dz, dz_centered] =
        takes_sums(args_.phases) ? sums_.total(channels) : sums_.cleared(0, channels);
    for (int64_t c = channels.begin; c < channels.end; ++c) {
      const GradCorrection<F> correction = finish_grad_sums<F>(args_, c, {dz[c], dz_centered[c]});
      table_[kMeanDz][c] = correction.mean_dz;
      table_[kSlope][c] = correction.slope;
    }
  }

  void training_dx(const Tile& tile) const {
    const bool reads_dz = rereads_dz<T>(args_);
    with_activation(reads_dz ? Activation::kNone : args_.activation, [&](auto activation) {
      const TrainingDxPass<T, activation()> pass{
          reader<activation()>(reads_dz ? args_.dz : args_.dy), dx_};
      walk(tiling_, tile, table_, pass);
    });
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
