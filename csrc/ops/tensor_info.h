// A tensor's dtype, device and shape, as values and as text for error messages.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <string>

#include "core/types.h"

namespace lrn_bn::ops {

using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;

struct Device {
  int32_t type;
  int32_t index;
};

Device device_of(const Tensor& tensor);

// Empty for a dtype that no kernel takes.
std::optional<DType> dtype_of(const Tensor& tensor);
int32_t torch_dtype_code(DType dtype);
size_t element_size(DType dtype);

// How many bytes the tensor's elements reach into its storage, and how many that has.
struct StorageUse {
  int64_t needed;
  int64_t available;
};
StorageUse storage_use(const Tensor& tensor);

inline bool is_float(DType dtype) { return dtype <= DType::kBFloat16; }
inline DType statistics_dtype(DType data) {
  return data == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
}

std::string dtype_name(DType dtype);
std::string dtype_name(const Tensor& tensor);
std::string device_name(const Tensor& tensor);
std::string shape_text(const Tensor& tensor);

}  // namespace lrn_bn::ops
