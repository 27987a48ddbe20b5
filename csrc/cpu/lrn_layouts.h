// LRN's two kernels. Neither ever subtracts from a window sum, so a spike or a NaN touches only the
// windows that hold it. Each returns whether it met an N that is beyond its arithmetic.
#pragma once

#include "core/kernels.h"

namespace lrn_bn::cpu {

// For long planes: vectors run along a plane, and the window slides from plane to plane.
bool lrn_by_planes(const LrnArgs& args, Context& context);
bool lrn_grad_by_planes(const LrnGradArgs& args, Context& context);

// For channels last and short planes: vectors run across the channels of a row.
bool lrn_by_rows(const LrnArgs& args, Context& context);
bool lrn_grad_by_rows(const LrnGradArgs& args, Context& context);

// Computes again, in double, every pixel that has such an N.
void mend_lrn(const LrnArgs& args, Context& context);
void mend_lrn_grad(const LrnGradArgs& args, Context& context);

}  // namespace lrn_bn::cpu
