// Batch norm with a slope for each channel, through a table of coefficients.
#include "core/batch_norm_channel.h"
#include "cuda/table_phases.cuh"

namespace lrn_bn::cuda {
namespace {

template <class F, class Args>
LRN_BN_DEVICE void start_row(TableRow<F>& row, const Args& args, int64_t channel,
                             const Normalizer<F>& normalizer) {
  row.normalizer = normalizer;
  row.leak = static_cast<F>(args.slopes.get(channel));
}

// From unrounded statistics, which it also hands on to the reserves.
template <class F>
struct ForwardRows {
  BatchNormArgs args;
  ChannelVector mean;
  ChannelVector variance;
  TableRow<F>* table;

  LRN_BN_DEVICE void operator()(int64_t channel, const Sums&) const {
    const double m = mean.get(channel), v = variance.get(channel);
    args.reserve_mean.set_if_present(channel, m);
    args.reserve_variance.set_if_present(channel, v);
    const ChannelValues values = {args.scale.get_or(channel, 1), args.offset.get_or(channel, 0), m,
                                  v};
    args.scale_copy.set_if_present(channel, values.scale);
    args.offset_copy.set_if_present(channel, values.offset);
    start_row(table[channel], args, channel, normalizer<F>(values, args.epsilon));
  }
};

template <class F>
struct BackwardRows {
  BatchNormGradArgs args;
  TableRow<F>* table;
  bool has_sums;

  LRN_BN_DEVICE void operator()(int64_t channel, const Sums& sums) const {
    TableRow<F>& row = table[channel];
    const ChannelValues given = read_channel(args, channel);
    if (!has_sums) {
      row.factor = dx_factor<F>(args, channel, given);
      return start_row(row, args, channel, normalizer<F>(given, args.epsilon));
    }
    row.correction = finish_grad_sums<F>(args, channel, given, {sums.first, sums.second});
    row.weight = 1;
  }
};

struct SlopeTerms {
  double* terms;

  LRN_BN_DEVICE void operator()(int64_t channel, const Sums& sums) const {
    terms[channel] = sums.first;
  }
};

template <class T>
void forward(const BatchNormArgs& args, Context& context) {
  using F = Compute<T>;
  const int64_t channels = args.extent.channels;
  const Tabled<T> tabled(1, args.extent, context);
  ForwardRows<F> rows = {args, args.mean, args.variance, tabled.table};
  if (args.statistics != Statistics::kGiven || args.batch_mean.present()) {
    double* const statistics = scratch<double>(context, 2 * channels);
    BatchNormArgs alone = args;
    alone.y = nullptr;
    alone.reserve_mean = rows.mean = {statistics, 1, DType::kFloat64};
    alone.reserve_variance = rows.variance = {statistics + channels, 1, DType::kFloat64};
    entries::batch_norm(alone, context);
  }
  for_each_channel(no_partials<F>(channels), rows, context);
  write_output(tabled, {args.activation, args.x, args.side_input, args.y}, context);
}

template <class T>
void backward(const BatchNormGradArgs& args, Context& context) {
  using F = Compute<T>;
  const Tabled<T> tabled(1, args.extent, context);
  const GradTensors tensors = tensors_of(args);
  Partials<F> partials = no_partials<F>(args.extent.channels);
  for_each_channel(partials, BackwardRows<F>{args, tabled.table, false}, context);
  if (args.phases != GradPhases::kApplyGathered) {
    GradTensors first = tensors;
    if (corrects_dx(args.phases)) first.dx = nullptr;
    partials = sum_gradients(tabled, first, args.slope_terms != nullptr, context);
  }
  for_each_channel(partials, BackwardRows<F>{args, tabled.table, true}, context);
  if (args.slope_terms) for_each_channel(partials.later(1), SlopeTerms{args.slope_terms}, context);
  if (corrects_dx(args.phases)) write_corrected_dx(tabled, for_second_pass<T>(tensors), context);
}

}  // namespace
}  // namespace lrn_bn::cuda

namespace lrn_bn::entries {

void batch_norm_prelu(const BatchNormArgs& args, Context& context) {
  with_float_type(args.dtype,
                  [&](auto element) { cuda::forward<decltype(element)>(args, context); });
}

void batch_norm_prelu_grad(const BatchNormGradArgs& args, Context& context) {
  with_float_type(args.dtype,
                  [&](auto element) { cuda::backward<decltype(element)>(args, context); });
}

}  // namespace lrn_bn::entries
