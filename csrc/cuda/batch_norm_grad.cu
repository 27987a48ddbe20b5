// Batch norm's backward pass: dz and its sums, then dx.
#include "cuda/fetched.cuh"
#include "cuda/grad_values.cuh"
#include "cuda/sweep.cuh"

namespace lrn_bn::cuda {
namespace {

template <class T, class F = Compute<T>>
struct GradReader {
  Activator<F> activator;
  Third third;

  GradReader(const GradTensors& tensors, double negative_slope)
      : activator{tensors.activation, static_cast<F>(negative_slope)}, third(third_of(tensors)) {}

  template <class Normalizers>
  LRN_BN_DEVICE GradValues<T> operator()(const Pack<T> (&packs)[3],
                                         Normalizers normalizer_of) const {
    GradValues<T> values(packs, third, normalizer_of);
    activator.take_back(values.dz, values.z);
    return values;
  }
};

struct FetchesChannel {
  BatchNormGradArgs args;

  LRN_BN_DEVICE FetchedChannel fetch(int64_t channel, bool) const {
    FetchedChannel fetched;
    fetched.fetch(args, channel);
    return fetched;
  }
};

template <class F>
struct GivenNormalizer : FetchesChannel {
  LRN_BN_DEVICE Normalizer<F> finish(const FetchedChannel& fetched, int64_t, const Sums&,
                                     bool) const {
    return normalizer<F>(fetched.get(args), args.epsilon);
  }
};

// Sums dz. Writes it out for a side input, and scaled as dx outside training.
template <class T>
struct SumsPass {
  using F = Compute<T>;
  using Coefficients = Normalizer<F>;
  static constexpr bool kHasSamples = false;
  static constexpr bool kReadsSums = false;
  static constexpr int kInFlight = 4;
  static constexpr Summing kSumming = Summing::kPlain;

  Inputs<T, 3> inputs;
  GradReader<T> read;
  T* dz;  // either may be null
  T* dx;
  GivenNormalizer<F> given;

  LRN_BN_DEVICE const GivenNormalizer<F>& source(int64_t) const { return given; }

  template <class Normalizers>
  LRN_BN_DEVICE void visit(const Spot& spot, const Pack<T> (&packs)[3], const Normalizers& of_lane,
                           ThreadSums<T>& sums) const {
    GradValues<T> values = read(packs, [&](int lane) { return of_lane[lane]; });
    values.add_to(sums.of_lane, spot);
    if (dz != nullptr) store(dz, spot, narrow<T>(values.dz));
    if (dx == nullptr) return;
#pragma unroll
    for (int lane = 0; lane < kPackSize<T>; ++lane) values.dz[lane] *= of_lane[lane].gain;
    store(dx, spot, narrow<T>(values.dz));
  }
};

template <class F>
struct DxCoefficients {
  Normalizer<F> normalizer;
  GradCorrection<F> correction;
};

template <class F>
struct FinishGradients : FetchesChannel {
  LRN_BN_DEVICE DxCoefficients<F> finish(const FetchedChannel& fetched, int64_t channel,
                                         const Sums& sums, bool writes) const {
    const ChannelValues given = fetched.get(args);
    return {normalizer<F>(given, args.epsilon),
            finish_grad_sums<F>(args, channel, given, {sums.first, sums.second}, writes)};
  }
};

// The dx of training, which depends on the sums.
template <class T>
struct TrainingDxPass {
  using F = Compute<T>;
  using Coefficients = DxCoefficients<F>;
  static constexpr bool kHasSamples = false;
  static constexpr bool kReadsSums = true;
  static constexpr int kInFlight = 4;
  static constexpr Summing kSumming = Summing::kNone;

  Inputs<T, 3> inputs;
  GradReader<T> read;
  T* dz;  // may be null
  T* dx;
  FinishGradients<F> finish;

  LRN_BN_DEVICE const FinishGradients<F>& source(int64_t) const { return finish; }

  template <class Lanes>
  LRN_BN_DEVICE void visit(const Spot& spot, const Pack<T> (&packs)[3], const Lanes& of_lane,
                           ThreadSums<T>&) const {
    GradValues<T> values = read(packs, [&](int lane) { return of_lane[lane].normalizer; });
    if (sizeof(T) == 2 && dz != nullptr) store(dz, spot, narrow<T>(values.dz));
#pragma unroll
    for (int lane = 0; lane < kPackSize<T>; ++lane) {
      const auto& [normalizer, correction] = of_lane[lane];
      const F shifted = values.dz[lane] - correction.mean_dz;
      values.dz[lane] = fma(-values.centered[lane], correction.slope, shifted) * normalizer.gain;
    }
    store(dx, spot, narrow<T>(values.dz));
  }
};

template <class T>
Inputs<T, 3> inputs_of(const GradTensors& tensors, const Extent& extent) {
  return make_inputs<T>(extent.size(), tensors.dy, tensors.x,
                        tensors.y ? tensors.y : tensors.side_input);
}

template <class T>
void backward(const BatchNormGradArgs& args, Context& context) {
  using F = Compute<T>;
  const Extent& extent = args.extent;
  const GradTensors tensors = tensors_of(args), again = for_second_pass<T>(tensors);
  const auto none = no_partials<F>(extent.channels);
  const FinishGradients<F> finish = {{args}};
  T* const dx = static_cast<T*>(args.dx);
  SumsPass<T> first = {inputs_of<T>(tensors, extent),
                       {tensors, args.negative_slope},
                       static_cast<T*>(args.dz),
                       dx,
                       {{args}}};
  if (!corrects_dx(args.phases) || extent.size() == 0) {
    const Sweep kind = takes_sums(args.phases) ? Sweep::kSumming : Sweep::kForwards;
    const Partials<F> partials = sweep(extent, first, kind, none, context);
    if (takes_sums(args.phases)) finish_channels(partials, finish, context);
    return;
  }
  const auto dx_pass = [&](const GradTensors& from) {
    return TrainingDxPass<T>{
        inputs_of<T>(from, extent), {from, args.negative_slope}, nullptr, dx, finish};
  };
  TrainingDxPass<T> second = dx_pass(again);
  if (args.phases == GradPhases::kApplyGathered) {
    sweep(extent, second, Sweep::kBackwards, none, context);
    return;
  }
  first.dx = nullptr;
  // A dz that is not read again would only push the inputs out of L2.
  if (!rereads_dz<T>(tensors)) std::swap(first.dz, second.dz);
  sweep_twice(extent, first, second, rereads_dz<T>(tensors) ? dx_pass(tensors) : second, context);
}

}  // namespace
}  // namespace lrn_bn::cuda

void lrn_bn::entries::batch_norm_grad(const BatchNormGradArgs& args, Context& context) {
  with_float_type(args.dtype,
                  [&](auto element) { cuda::backward<decltype(element)>(args, context); });
}
