#include "cpu/lrn_layouts.h"

namespace lrn_bn::entries {

using namespace cpu;

namespace {

bool has_long_planes(const Extent& extent) { return extent.inner >= 32; }

}  // namespace

void lrn(const LrnArgs& args, Context& context) {
  const auto kernel = has_long_planes(args.extent) ? lrn_by_planes : lrn_by_rows;
  if (kernel(args, context)) mend_lrn(args, context);
}

void lrn_grad(const LrnGradArgs& args, Context& context) {
  const auto kernel = has_long_planes(args.extent) ? lrn_grad_by_planes : lrn_grad_by_rows;
  if (kernel(args, context)) mend_lrn_grad(args, context);
}

}  // namespace lrn_bn::entries
