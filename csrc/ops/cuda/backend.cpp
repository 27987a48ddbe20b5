#include "ops/backend.h"

#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/headeronly/util/shim_utils.h>

namespace lrn_bn::backend {

const Kernels& kernels() { return *torch_lrn_bn_kernels(); }

void* current_stream(int32_t device_index) {
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device_index, &stream));
  return stream;
}

MemoryAccess memory_access(size_t, int) { return {}; }

void prepare_output(void*, size_t) {}

}  // namespace lrn_bn::backend
