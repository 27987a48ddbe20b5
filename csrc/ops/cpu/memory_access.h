// Chooses how the CPU kernels reach memory, by timing the ways on this machine.
#pragma once

#include "core/kernels.h"

namespace lrn_bn::backend {

// Does nothing once there is a choice, or for a small output. Else it overwrites the output.
void choose_memory_access(void* output, size_t elements, size_t element_bytes, Context& context);

}  // namespace lrn_bn::backend
