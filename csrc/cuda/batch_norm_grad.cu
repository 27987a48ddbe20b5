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

// With 16 bits, a thread's eight sets of coefficients leave room for fewer packs.
template <class T>
constexpr int kPacksInFlight = sizeof(T) == 2 ? 3 : 4;

template <class F>
struct Gains {
  Normalizer<F> normalizer;
  F factor;
};

template <class F>
struct GivenGains {
  struct Fetched {
    FetchedChannel given;
    FetchedValue current_scale;
  };

  BatchNormGradArgs args;

  LRN_BN_DEVICE Fetched fetch(int64_t channel, bool) const {
    Fetched fetched;
    fetched.given.fetch(args, channel);
    fetched.current_scale.fetch(args.current_scale, channel);
    return fetched;
  }

  LRN_BN_DEVICE Gains<F> finish(const Fetched& fetched, int64_t, const Sums&, bool) const {
    const ChannelValues given = fetched.given.get(args);
    const double current_scale = fetched.current_scale.get_or(args.current_scale, given.scale);
    return {normalizer<F>(given, args.epsilon), dx_factor<F>(given, current_scale, args.epsilon)};
  }
};

// Sums dz. Writes it out for a side input, and scaled as dx outside training.
template <class T>
struct SumsPass {
  using F = Compute<T>;
  using Coefficients = Gains<F>;
  static constexpr bool kHasSamples = false;
  static constexpr bool kReadsSums = false;
  static constexpr int kInFlight = kPacksInFlight<T>;
  static constexpr Summing kSumming = Summing::kPlain;

  Inputs<T, 3> inputs;
  GradReader<T> read;
  T* dz;  // either may be null
  T* dx;
  GivenGains<F> given;

  LRN_BN_DEVICE const GivenGains<F>& source(int64_t) const { return given; }

  template <class Lanes>
  LRN_BN_DEVICE void visit(const Spot& spot, const Pack<T> (&packs)[3], const Lanes& of_lane,
                           ThreadSums<T>& sums) const {
    GradValues<T> values = read(packs, [&](int lane) { return of_lane[lane].normalizer; });
    values.add_to(sums.of_lane, spot);
    if (dz != nullptr) store(dz, spot, narrow<T>(values.dz));
    if (dx == nullptr) return;
#pragma unroll
    for (int lane = 0; lane < kPackSize<T>; ++lane) values.dz[lane] *= of_lane[lane].factor;
    store(dx, spot, narrow<T>(values.dz));
  }
};

template <class F>
struct DxCoefficients {
  Gains<F> gains;
  GradCorrection<F> correction;
};

template <class F>
struct FinishGradients : GivenGains<F> {
  using typename GivenGains<F>::Fetched;

  LRN_BN_DEVICE DxCoefficients<F> finish(const Fetched& fetched, int64_t channel, const Sums& sums,
                                         bool writes) const {
    const ChannelValues given = fetched.given.get(this->args);
    return {GivenGains<F>::finish(fetched, channel, sums, writes),
            finish_grad_sums<F>(this->args, channel, given, {sums.first, sums.second}, writes)};
  }
};

// The dx of training, which depends on the sums.
template <class T>
struct TrainingDxPass {
  using F = Compute<T>;
  using Coefficients = DxCoefficients<F>;
  static constexpr bool kHasSamples = false;
  static constexpr bool kReadsSums = true;
  static constexpr int kInFlight = kPacksInFlight<T>;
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
    GradValues<T> values = read(packs, [&](int lane) { return of_lane[lane].gains.normalizer; });
    if (sizeof(T) == 2 && dz != nullptr) store(dz, spot, narrow<T>(values.dz));
#pragma unroll
    for (int lane = 0; lane < kPackSize<T>; ++lane) {
      const auto& [gains, correction] = of_lane[lane];
      const F shifted = values.dz[lane] - correction.mean_dz;
      values.dz[lane] = fma(-values.centered[lane], correction.slope, shifted) * gains.factor;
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
                       {args}};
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
