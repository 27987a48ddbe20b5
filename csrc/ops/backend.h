// What differs between the CPU and the CUDA build of the ops. ops/<device>/ defines it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/kernels.h"

namespace lrn_bn::backend {

const Kernels& kernels();

// The stream that torch is using on this device; null on the CPU.
void* current_stream(int32_t device_index);

// For a call whose tensors have so many bytes each.
MemoryAccess memory_access(size_t bytes, int threads);

// Called on each freshly allocated output before anything is written to it.
void prepare_output(void* data, size_t bytes);

}  // namespace lrn_bn::backend
