#include "ops/tensor_info.h"

#include <iterator>

namespace lrn_bn::ops {
namespace {

struct KnownDType {
  int32_t (*code)();
  const char* name;
  size_t size;
};

// In the order of DType.
constexpr KnownDType kKernelDTypes[] = {
    {aoti_torch_dtype_float32, "float32", 4}, {aoti_torch_dtype_float64, "float64", 8},
    {aoti_torch_dtype_float16, "float16", 2}, {aoti_torch_dtype_bfloat16, "bfloat16", 2},
    {aoti_torch_dtype_int8, "int8", 1},       {aoti_torch_dtype_int16, "int16", 2},
    {aoti_torch_dtype_int32, "int32", 4},     {aoti_torch_dtype_int64, "int64", 8},
    {aoti_torch_dtype_uint8, "uint8", 1},     {aoti_torch_dtype_uint16, "uint16", 2},
    {aoti_torch_dtype_uint32, "uint32", 4},   {aoti_torch_dtype_uint64, "uint64", 8},
};

constexpr KnownDType kOtherDTypes[] = {
    {aoti_torch_dtype_bool, "bool", 1},
    {aoti_torch_dtype_complex32, "complex32", 4},
    {aoti_torch_dtype_complex64, "complex64", 8},
    {aoti_torch_dtype_complex128, "complex128", 16},
    {aoti_torch_dtype_float8_e5m2, "float8_e5m2", 1},
    {aoti_torch_dtype_float8_e4m3fn, "float8_e4m3fn", 1},
};

int32_t dtype_code(const Tensor& tensor) {
  int32_t code;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &code));
  return code;
}

}  // namespace

Device device_of(const Tensor& tensor) {
  Device device;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor.get(), &device.type));
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_index(tensor.get(), &device.index));
  return device;
}

std::optional<DType> dtype_of(const Tensor& tensor) {
  const int32_t code = dtype_code(tensor);
  for (size_t i = 0; i < std::size(kKernelDTypes); ++i) {
    if (kKernelDTypes[i].code() == code) return static_cast<DType>(i);
  }
  return std::nullopt;
}

int32_t torch_dtype_code(DType dtype) { return kKernelDTypes[static_cast<int>(dtype)].code(); }

size_t element_size(DType dtype) { return kKernelDTypes[static_cast<int>(dtype)].size; }

StorageUse storage_use(const Tensor& tensor) {
  if (tensor.numel() == 0) return {0, 0};
  int64_t last, available;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_offset(tensor.get(), &last));
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(tensor.get(), &available));
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  for (size_t axis = 0; axis < sizes.size(); ++axis) last += (sizes[axis] - 1) * strides[axis];
  const auto bytes = static_cast<int64_t>(aoti_torch_dtype_element_size(dtype_code(tensor)));
  return {(last + 1) * bytes, available};
}

std::string dtype_name(DType dtype) { return kKernelDTypes[static_cast<int>(dtype)].name; }

std::string dtype_name(const Tensor& tensor) {
  if (const auto dtype = dtype_of(tensor)) return dtype_name(*dtype);
  for (const KnownDType& other : kOtherDTypes) {
    if (other.code() == dtype_code(tensor)) return other.name;
  }
  return "torch's scalar type " + std::to_string(dtype_code(tensor));
}

std::string device_name(const Tensor& tensor) {
  const Device device = device_of(tensor);
  if (device.type == aoti_torch_device_type_cpu()) return "cpu";
  if (device.type == aoti_torch_device_type_cuda()) return "cuda:" + std::to_string(device.index);
  return "torch's device type " + std::to_string(device.type);
}

std::string shape_text(const Tensor& tensor) {
  std::string text;
  for (const int64_t size : tensor.sizes())
    text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "(" + text + (tensor.dim() == 1 ? ",)" : ")");
}

}  // namespace lrn_bn::ops
