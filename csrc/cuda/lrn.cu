// Chooses among the LRN kernels. Each direction is one launch.
#include "cuda/lrn_columns.cuh"
#include "cuda/lrn_general.cuh"
#include "cuda/lrn_rows.cuh"

namespace lrn_bn::cuda {
namespace {

// The windows that are kept in registers: up to AlexNet's, and up to TensorFlow's default.
constexpr int kSmallRadius = 2;
constexpr int kMediumRadius = 5;

// Those kernels count along a pixel's channels in 32 bits, and some way past both ends.
bool has_short_columns(const Extent& extent) {
  return extent.channels <= 1 << 30 && (extent.channels + 64) * extent.inner <= INT32_MAX;
}

template <int kRadius, LrnInputs kInputs, class T>
void launch_narrow_lrn(const LrnJob<T>& job, Context& context) {
  if (job.extent.inner == 1) {
    launch_lrn_rows<kRadius, kInputs>(job, context);
  } else {
    launch_lrn_columns<kRadius, kInputs>(job, context);
  }
}

template <LrnInputs kInputs, class Args>
void launch_lrn(const Args& args, const void* dy, const void* y, void* output, Context& context) {
  with_float_type(args.dtype, [&](auto element) {
    using T = decltype(element);
    const LrnParameters& parameters = args.parameters;
    const auto job_in = [&](auto compute) -> LrnJob<T, decltype(compute)> {
      return {args.extent,
              parameters.before,
              parameters.after,
              LrnMath<T, decltype(compute)>(parameters),
              static_cast<const T*>(args.x),
              static_cast<const T*>(dy),
              static_cast<const T*>(y),
              static_cast<T*>(output)};
    };
    if (needs_double(parameters)) return launch_general_lrn(job_in(double{}), context);
    const LrnJob<T> job = job_in(Compute<T>{});
    if constexpr (!std::is_same_v<T, double>) {
      if (allows_quick_power(parameters) && has_short_columns(args.extent)) {
        const int64_t radius = larger(job.before, job.after);
        if (radius <= kSmallRadius) return launch_narrow_lrn<kSmallRadius, kInputs>(job, context);
        if (radius <= kMediumRadius) return launch_narrow_lrn<kMediumRadius, kInputs>(job, context);
      }
    }
    launch_general_lrn(job, context);
  });
}

}  // namespace
}  // namespace lrn_bn::cuda

namespace lrn_bn::entries {

using namespace cuda;

void lrn(const LrnArgs& args, Context& context) {
  launch_lrn<LrnInputs::kX>(args, nullptr, nullptr, args.y, context);
}

void lrn_grad(const LrnGradArgs& args, Context& context) {
  if (args.y == nullptr)
    return launch_lrn<LrnInputs::kXDy>(args, args.dy, nullptr, args.dx, context);
  launch_lrn<LrnInputs::kXDyY>(args, args.dy, args.y, args.dx, context);
}

}  // namespace lrn_bn::entries
