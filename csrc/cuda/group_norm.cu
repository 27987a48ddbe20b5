// Group norm: batch norm's walks over each sample, with a small launch between two of them
// that merges channels into groups; or all of that in one launch.
#include "core/group.h"
#include "cuda/group_steps.cuh"
#include "cuda/shifted_sums.cuh"
#include "cuda/table_passes.cuh"
#include "cuda/whole_groups.cuh"

namespace lrn_bn::cuda {
namespace {

template <class T>
struct SampleShiftedSumsPass : ShiftedSumsPass<T> {
  static constexpr bool kHasSamples = true;
  static constexpr int kInFlight = 4;  // a thread often has no more of a channel
};

template <class F>
LRN_BN_DEVICE void start_rows(const Group<F>& group, TableRow<F>* table) {
  for (int64_t c = Warp{}.first(); c < group.size(); c += Warp::kSize) {
    table[group.first_channel() + c].normalizer = group.normalizer(c);
    table[group.first_channel() + c].leak = group.leak(c);
    table[group.first_channel() + c].factor = group.factor();
  }
}

template <class F>
struct ReadStatistics {
  using Team = Warp;

  GroupNorm norm;
  TableRow<F>* table;

  LRN_BN_DEVICE void channel(int, int64_t, int64_t, const Sums&) const {}

  LRN_BN_DEVICE void group(int64_t index) const {
    Group<F> group(norm, index);
    group.read_statistics(Team{});
    start_rows(group, table);
  }
};

template <class T>
struct TakeStatistics {
  using Team = Warp;

  GroupNormArgs args;
  Tabled<T> tabled;
  BatchMoments<T> of_sample;
  Moments* moments;

  LRN_BN_DEVICE void channel(int, int64_t sample, int64_t channel, const Sums& sums) const {
    const int64_t first = sample * tabled.sample.size();
    moments[sample * tabled.sample.channels + channel] =
        of_sample.of(of_sample.fetch(channel, first), sums);
  }

  LRN_BN_DEVICE void group(int64_t index) const {
    Group<Compute<T>> group(args.norm, index);
    group.take_statistics(args, moments + group.first_channel(), Team{});
    start_rows(group, tabled.table);
  }
};

template <class F>
struct FinishGroupSums {
  using Team = Warp;

  GroupNormGradArgs args;
  int64_t channels;
  TableRow<F>* table;

  LRN_BN_DEVICE void channel(int set, int64_t sample, int64_t channel, const Sums& sums) const {
    (set == 0 ? args.offset_terms : args.slope_terms)[sample * channels + channel] = sums.first;
    if (set == 0) args.scale_terms[sample * channels + channel] = sums.second;
  }

  LRN_BN_DEVICE void group(int64_t index) const {
    Group<F> group(args.norm, index);
    group.read_statistics(Team{});
    TableRow<F>* const rows = table + group.first_channel();
    group.finish_grad_sums(args, Team{},
                           [rows](int64_t c, const GradCorrection<F>& correction, F weight) {
                             rows[c].correction = correction;
                             rows[c].weight = weight;
                           });
  }
};

template <class T>
void read_statistics(const GroupNorm& norm, const Tabled<T>& tabled, Context& context) {
  using F = Compute<T>;
  for_groups(tabled, no_partials<F>(tabled.sample.channels), 0, norm.groups.size,
             ReadStatistics<F>{norm, tabled.table}, context);
}

// The first pass of a forward call, and the step after it.
template <class T>
struct Statistics {
  Statistics(const GroupNormArgs& args, const Tabled<T>& tabled, Context& context)
      : step{args,
             tabled,
             {args.tensors.x, tabled.sample},
             scratch<Moments>(context, args.norm.groups.all_channels())},
        pass{{tabled.inputs(args.tensors.x), step.of_sample.shift, tabled.sample.size()}} {}

  void take(Context& context) const {
    const Tabled<T>& tabled = step.tabled;
    const auto none = no_partials<Compute<T>>(tabled.sample.channels);
    const auto partials =
        sweep(tabled.sample, pass, Sweep::kSumming, none, context, tabled.samples);
    for_groups(tabled, partials, 1, step.args.norm.groups.size, step, context);
  }

  const TakeStatistics<T> step;
  const SampleShiftedSumsPass<T> pass;
};

template <class T>
void forward(const GroupNormArgs& args, Context& context) {
  const Groups& groups = args.norm.groups;
  const Tabled<T> tabled = tabled_for<T>(groups, context);
  if (args.variance == nullptr) {
    read_statistics(args.norm, tabled, context);
    return write_output(tabled, args.tensors, context);
  }
  const Statistics<T> statistics(args, tabled, context);
  const auto output = output_pass(tabled, args.tensors);
  if (const auto plan = GroupPlan<T>::of(groups); plan && output.inputs.are_whole_packs()) {
    return launch_whole_groups(*plan, Nothing{}, statistics.pass, 1, statistics.step, output,
                               context);
  }
  statistics.take(context);
  write_output(tabled, args.tensors, context);
}

GradTensors without_dx(GradTensors tensors) {
  tensors.dx = nullptr;
  return tensors;
}

template <class T>
void backward(const GroupNormGradArgs& args, Context& context) {
  using F = Compute<T>;
  const Tabled<T> tabled = tabled_for<T>(args.norm.groups, context);
  const bool of_slopes = args.slope_terms != nullptr;
  const FinishGroupSums<F> step = {args, tabled.sample.channels, tabled.table};
  const auto sums = sums_pass(tabled, without_dx(args.tensors), of_slopes);
  if (const auto plan = GroupPlan<T>::of(args.norm.groups); plan && sums.inputs.are_whole_packs()) {
    const ReadStatistics<F> start = {args.norm, tabled.table};
    const auto dx = dx_pass(tabled, args.tensors);  // not from dz: see `sweep_twice`
    return launch_whole_groups(*plan, start, sums, 1 + of_slopes, step, dx, context);
  }
  read_statistics(args.norm, tabled, context);
  const auto partials = sum_gradients(tabled, without_dx(args.tensors), of_slopes, context);
  for_groups(tabled, partials, 1 + of_slopes, args.norm.groups.size, step, context);
  write_corrected_dx(tabled, for_second_pass<T>(args.tensors), context);
}

// Lane i of every warp works for one value, and so do all lanes where the gradient has just one.
__global__ void __launch_bounds__(kBlock) parameter_grads_kernel(ParameterGradsArgs args) {
  const unsigned blocks = gridDim.x / 3, which = blockIdx.x / blocks;
  const ParameterGrad grad = which == 0   ? args.grads[0]
                             : which == 1 ? args.grads[1]
                                          : args.grads[2];
  const int width = grad.size == 1 ? 1 : kWarp, team = kBlock / width;
  const int64_t first = int64_t{blockIdx.x % blocks} * kWarp, index = first + threadIdx.x % width;
  if (first >= grad.size) return;
  double sum = 0;
  const int64_t stride = team * grad.size;
  for (int64_t i = index + threadIdx.x / width * grad.size; index < grad.size && i < args.terms;
       i += kPartialsInFlight * stride) {
    double loaded[kPartialsInFlight];
#pragma unroll
    for (int k = 0; k < kPartialsInFlight; ++k) {
      loaded[k] = i + k * stride < args.terms ? grad.terms[i + k * stride] : 0;
    }
#pragma unroll
    for (int k = 0; k < kPartialsInFlight; ++k) sum += loaded[k];
  }
  double* const sums = shared_memory<double>();
  sums[threadIdx.x] = sum;
  __syncthreads();
  if (static_cast<int>(threadIdx.x) >= width || index >= grad.size) return;
  for (int member = 1; member < team; ++member) sum += sums[threadIdx.x + member * width];
  grad.values.set(index, sum);
}

}  // namespace
}  // namespace lrn_bn::cuda

namespace lrn_bn::entries {

void group_norm(const GroupNormArgs& args, Context& context) {
  cuda::with_element_of(args.norm,
                        [&](auto element) { cuda::forward<decltype(element)>(args, context); });
}

void group_norm_grad(const GroupNormGradArgs& args, Context& context) {
  cuda::with_element_of(args.norm,
                        [&](auto element) { cuda::backward<decltype(element)>(args, context); });
}

void parameter_grads(const ParameterGradsArgs& args, Context& context) {
  using namespace cuda;
  int64_t largest = 0;
  for (const ParameterGrad& grad : args.grads) largest = larger(largest, grad.size);
  if (largest == 0) return;
  launch(parameter_grads_kernel, {3 * ceil_div(largest, kWarp), kBlock, kBlock * sizeof(double)},
         context, args);
}

}  // namespace lrn_bn::entries
