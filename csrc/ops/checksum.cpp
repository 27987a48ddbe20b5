#include <torch/csrc/stable/library.h>

#include <algorithm>

#include "ops/backend.h"
#include "ops/call.h"
#include "ops/checks.h"

namespace lrn_bn::ops {
namespace {

constexpr int64_t kBytesInPart = 64 << 10;
constexpr int64_t kMostParts = 512;

Tensor checksum(const Tensor& x) {
  const Checks checks("checksum", "x", x);

  Call call(x, checks.dtype());
  const int64_t bytes = x.numel() * element_size(checks.dtype());
  const int64_t parts = std::clamp<int64_t>(bytes / kBytesInPart, 1, kMostParts);
  Tensor sums = call.vector_output(parts, DType::kInt64);
  backend::kernels().checksum(
      {bytes, call.main_data(), parts, static_cast<uint64_t*>(sums.mutable_data_ptr())}, call);
  return sums;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(torch_lrn_bn, LRN_BN_DISPATCH_KEY, m) {
  m.impl("_checksum", TORCH_BOX(&checksum));
}

}  // namespace lrn_bn::ops
