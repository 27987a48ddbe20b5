// Group norm and GRN: batch norm's walks over each sample, with a small launch between two of them
// that merges channels into groups; or all of that in one launch.
#include "core/group.h"
#include "core/response.h"
#include "cuda/shifted_sums.cuh"
#include "cuda/table_passes.cuh"
#include "cuda/whole_groups.cuh"

namespace lrn_bn::cuda {
namespace {

constexpr int kWarpsInBlock = kBlock / kWarp;

struct Warp {
  static constexpr int64_t kSize = kWarp;

  LRN_BN_DEVICE int64_t first() const { return threadIdx.x % kWarp; }

  LRN_BN_DEVICE double sum(double value) const {
#pragma unroll
    for (int flipped = kWarp / 2; flipped > 0; flipped /= 2) {
      value += __shfl_xor_sync(kWholeWarp, value, flipped);
    }
    return value;
  }
};

struct WholeBlock {
  static constexpr int64_t kSize = kBlock;

  LRN_BN_DEVICE int64_t first() const { return threadIdx.x; }

  LRN_BN_DEVICE double sum(double value) const {
    double* const of_warps = shared_memory<double>();
    value = Warp{}.sum(value);
    if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = value;
    __syncthreads();
    double total = 0;
    for (int warp = 0; warp < kWarpsInBlock; ++warp) total += of_warps[warp];
    __syncthreads();
    return total;
  }
};

template <template <class> class Kind>
constexpr bool kIsResponse = std::is_same_v<Kind<float>, Response<float>>;

// GRN's one group has all of a sample's channels.
template <template <class> class Kind>
using TeamFor = std::conditional_t<kIsResponse<Kind>, WholeBlock, Warp>;

template <class T>
Tabled<T> tabled_for(const Groups& groups, Context& context) {
  if (!groups.are_contiguous()) return {groups.samples, groups.sample, context};
  return {1, {1, groups.all_channels(), groups.sample.inner}, context};
}

template <class T>
struct SampleShiftedSumsPass : ShiftedSumsPass<T> {
  static constexpr bool kHasSamples = true;
  static constexpr int kInFlight = 4;  // a thread often has no more of a channel
};

// A block takes a few groups of one sample. It adds up each of `sets` of their channels' partial
// sums for step.channel(), and then gives each group to a team for step.group().
template <class F, class Step>
__global__ void __launch_bounds__(kBlock, kSweepBlocksPerMultiprocessor)
    groups_kernel(Partials<F> partials, int sets, int64_t samples, int64_t group_size,
                  int per_block, Step step) {
  const unsigned blocks = gridDim.x / static_cast<unsigned>(samples);
  const int64_t sample = blockIdx.x / blocks, groups = partials.extent.channels / group_size;
  const int64_t first = int64_t{blockIdx.x % blocks} * per_block,
                end = smaller(first + per_block, groups);
  for (int set = 0; set < sets; ++set) {
    for (int64_t from = first * group_size; from < end * group_size; from += kBlock) {
      const int count = smaller<int64_t>(end * group_size - from, kBlock);
      const Sums sums =
          add_in_block(partials.later(set * samples + sample),
                       {from, count, partials.extent.channels}, shared_memory<SumPair<F>>());
      if (static_cast<int>(threadIdx.x) < count)
        step.channel(set, sample, from + threadIdx.x, sums);
      __syncthreads();
    }
  }
  constexpr int kTeam = Step::Team::kSize;
  for (int64_t group = first + threadIdx.x / kTeam; group < end; group += kBlock / kTeam) {
    step.group(sample * groups + group);
  }
}

template <class T, class Step>
void for_groups(const Tabled<T>& tabled, const Partials<Compute<T>>& partials, int sets,
                int64_t group_size, const Step& step, Context& context) {
  const int64_t groups = tabled.sample.channels / group_size;
  const int per_block = smaller<int64_t>(ceil_div(tabled.samples * groups, wave_of_blocks()),
                                         kBlock / Step::Team::kSize);
  const int64_t blocks = ceil_div(groups, per_block);
  launch(groups_kernel<Compute<T>, Step>,
         {tabled.samples * blocks, kBlock, kTeamSumBytes<Compute<T>>}, context, partials, sets,
         tabled.samples, group_size, per_block, step);
}

template <template <class> class Kind, class F>
LRN_BN_DEVICE void start_rows(const Kind<F>& group, TableRow<F>* table) {
  for (int64_t c = TeamFor<Kind>{}.first(); c < group.size(); c += TeamFor<Kind>::kSize) {
    table[group.first_channel() + c].normalizer = group.normalizer(c);
    table[group.first_channel() + c].leak = group.leak(c);
    table[group.first_channel() + c].factor = group.factor();
  }
}

template <template <class> class Kind, class F>
struct ReadStatistics {
  using Team = TeamFor<Kind>;

  GroupNorm norm;
  TableRow<F>* table;

  LRN_BN_DEVICE void channel(int, int64_t, int64_t, const Sums&) const {}

  LRN_BN_DEVICE void group(int64_t index) const {
    Kind<F> group(norm, index);
    group.read_statistics(Team{});
    start_rows(group, table);
  }
};

template <template <class> class Kind, class T>
struct TakeStatistics {
  using Team = TeamFor<Kind>;

  GroupNormArgs args;
  Tabled<T> tabled;
  BatchMoments<T> of_sample;
  Moments* moments;

  LRN_BN_DEVICE void channel(int, int64_t sample, int64_t channel, const Sums& sums) const {
    const int64_t first = sample * tabled.sample.size();
    Moments found = of_sample.of(of_sample.fetch(channel, first), sums);
    if (kIsResponse<Kind> &&
        squares_left_the_range<Compute<T>>(sums.first, sums.second, found.count)) {
      const auto* const x = static_cast<const ElementOfX<T>*>(args.tensors.x) + first;
      found =
          moments_in_double(tabled.sample, channel, 0, [x](int64_t at) { return widen(x[at]); });
    }
    moments[sample * tabled.sample.channels + channel] = found;
  }

  LRN_BN_DEVICE void group(int64_t index) const {
    Kind<Compute<T>> group(args.norm, index);
    group.take_statistics(args, moments + group.first_channel(), Team{});
    start_rows(group, tabled.table);
  }
};

template <template <class> class Kind, class F>
struct FinishGroupSums {
  using Team = TeamFor<Kind>;

  GroupNormGradArgs args;
  int64_t channels;
  TableRow<F>* table;

  LRN_BN_DEVICE void channel(int set, int64_t sample, int64_t channel, const Sums& sums) const {
    (set == 0 ? args.offset_terms : args.slope_terms)[sample * channels + channel] = sums.first;
    if (set == 0) args.scale_terms[sample * channels + channel] = sums.second;
  }

  LRN_BN_DEVICE void group(int64_t index) const {
    Kind<F> group(args.norm, index);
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
             ReadStatistics<Group, F>{norm, tabled.table}, context);
}

// The first pass of a forward call, and the step after it.
template <template <class> class Kind, class T>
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

  const TakeStatistics<Kind, T> step;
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
  const Statistics<Group, T> statistics(args, tabled, context);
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

// Once the table has the normalizers.
template <template <class> class Kind, class T>
void take_gradients(const GroupNormGradArgs& args, const Tabled<T>& tabled, Context& context) {
  const bool of_slopes = args.slope_terms != nullptr;
  const FinishGroupSums<Kind, Compute<T>> step = {args, tabled.sample.channels, tabled.table};
  const auto partials = sum_gradients(tabled, without_dx(args.tensors), of_slopes, context);
  for_groups(tabled, partials, 1 + of_slopes, args.norm.groups.size, step, context);
  write_corrected_dx(tabled, for_second_pass<T>(args.tensors), context);
}

template <class T>
void backward(const GroupNormGradArgs& args, Context& context) {
  using F = Compute<T>;
  const Tabled<T> tabled = tabled_for<T>(args.norm.groups, context);
  const bool of_slopes = args.slope_terms != nullptr;
  const auto sums = sums_pass(tabled, without_dx(args.tensors), of_slopes);
  if (const auto plan = GroupPlan<T>::of(args.norm.groups); plan && sums.inputs.are_whole_packs()) {
    const ReadStatistics<Group, F> start = {args.norm, tabled.table};
    const FinishGroupSums<Group, F> step = {args, tabled.sample.channels, tabled.table};
    const auto dx = dx_pass(tabled, args.tensors);  // not from dz: see `sweep_twice`
    return launch_whole_groups(*plan, start, sums, 1 + of_slopes, step, dx, context);
  }
  read_statistics(args.norm, tabled, context);
  take_gradients<Group>(args, tabled, context);
}

template <class T>
Tabled<T> take_responses(const GroupNormArgs& args, Context& context) {
  const Tabled<T> tabled = tabled_for<T>(args.norm.groups, context);
  Statistics<Response, T>(args, tabled, context).take(context);
  return tabled;
}

template <class Visit>
void with_element_of(const GroupNorm& norm, Visit visit) {
  with_float_types(norm.dtype, norm.widens, [&](auto of_x, auto element) {
    using X = decltype(of_x);
    visit(std::conditional_t<std::is_same_v<X, decltype(element)>, X, Widened<X>>{});
  });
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

void response_norm(const GroupNormArgs& args, Context& context) {
  cuda::with_element_of(args.norm, [&](auto element) {
    write_output(cuda::take_responses<decltype(element)>(args, context), args.tensors, context);
  });
}

void response_norm_grad(const ResponseNormGradArgs& args, Context& context) {
  cuda::with_element_of(args.statistics.norm, [&](auto element) {
    const auto tabled = cuda::take_responses<decltype(element)>(args.statistics, context);
    cuda::take_gradients<Response>(args.gradients, tabled, context);
  });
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
