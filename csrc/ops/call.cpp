#include "ops/call.h"

#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <stdexcept>

#include "ops/backend.h"

namespace lrn_bn::ops {
namespace {

// Whether some order of the axes is contiguous. Axes of size 1 may have any stride.
bool is_dense(const Tensor& tensor) {
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  const int64_t size = tensor.numel();
  for (int64_t covered = 1; covered < size;) {
    size_t axis = 0;
    while (axis < sizes.size() && (sizes[axis] == 1 || strides[axis] != covered)) ++axis;
    if (axis == sizes.size()) return false;
    covered *= sizes[axis];
  }
  return true;
}

bool same_layout(const Tensor& a, const Tensor& b) {
  const auto sizes = a.sizes(), a_strides = a.strides(), b_strides = b.strides();
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    if (sizes[axis] > 1 && a_strides[axis] != b_strides[axis]) return false;
  }
  return true;
}

void copy(const Tensor& to, const Tensor& from) {
  TORCH_ERROR_CODE_CHECK(aoti_torch_copy_(to.get(), from.get(), /*non_blocking=*/0));
}

}  // namespace

Call::Call(const Tensor& main, DType dtype)
    : device_(device_of(main)), dtype_(dtype), dense_(main) {
  if (!main.is_cpu()) guard_.emplace(device_.index);
  if (is_dense(main)) return;
  try {
    dense_ = torch::stable::empty_like(main);
  } catch (const std::runtime_error&) {
    throw_failed_allocation(main.numel() * element_size(dtype));
  }
  copy(dense_, main);
}

Extent Call::extent(int64_t channel_dim) const {
  const int64_t channels = dense_.size(channel_dim), size = dense_.numel();
  if (size == 0) return {0, channels, 1};
  const int64_t inner = channels == 1 ? size : dense_.stride(channel_dim);
  return {size / (channels * inner), channels, inner};
}

void Call::put_samples_apart() {
  const int64_t samples = dense_.size(0), size = dense_.numel();
  if (size == 0 || samples == 1 || dense_.stride(0) * samples == size) return;
  given_ = dense_;
  const auto sizes = given_->sizes();
  std::vector<int64_t> strides(sizes.size(), 1);
  for (size_t axis = sizes.size() - 1; axis > 0; --axis)
    strides[axis - 1] = strides[axis] * sizes[axis];
  dense_ = allocate(sizes.size(), sizes.data(), strides.data(), dtype_);
  copy(dense_, *given_);
}

Extent Call::sample_extent(int64_t channel_dim) const {
  const int64_t channels = dense_.size(channel_dim), size = dense_.numel() / dense_.size(0);
  const int64_t inner = channels == 1 ? size : dense_.stride(channel_dim);
  return {size / (channels * inner), channels, inner};
}

Tensor Call::as_given(const Tensor& output) const {
  if (!given_) return output;
  Tensor tensor =
      allocate(given_->dim(), given_->sizes().data(), given_->strides().data(), *dtype_of(output));
  copy(tensor, output);
  return tensor;
}

const void* Call::input(const Tensor& tensor) {
  if (tensor.numel() == 0 || same_layout(tensor, dense_)) return tensor.const_data_ptr();
  temporaries_.push_back(output(*dtype_of(tensor)));
  copy(temporaries_.back(), tensor);
  return temporaries_.back().const_data_ptr();
}

Tensor Call::output(DType dtype) {
  Tensor tensor = allocate(dense_.dim(), dense_.sizes().data(), dense_.strides().data(), dtype);
  backend::prepare_output(tensor.mutable_data_ptr(), dense_.numel() * element_size(dtype));
  return tensor;
}

Tensor Call::vector_output(int64_t size, DType dtype) const {
  const int64_t stride = 1;
  return allocate(1, &size, &stride, dtype);
}

Tensor Call::matrix_output(int64_t rows, int64_t columns, DType dtype) const {
  const int64_t sizes[] = {rows, columns}, strides[] = {std::max<int64_t>(columns, 1), 1};
  return allocate(2, sizes, strides, dtype);
}

Tensor Call::scalar_output(DType dtype) const {
  const int64_t unused = 0;
  return allocate(0, &unused, &unused, dtype);
}

Tensor Call::gradient_for(const OptionalTensor& parameter, int64_t size) const {
  if (!parameter) return vector_output(size, statistics_dtype(dtype_));
  const DType dtype = *dtype_of(*parameter);
  return parameter->dim() == 1 ? vector_output(parameter->size(0), dtype)
                               : matrix_output(parameter->size(0), parameter->size(1), dtype);
}

Tensor Call::allocate(int64_t rank, const int64_t* sizes, const int64_t* strides,
                      DType dtype) const {
  AtenTensorHandle handle = nullptr;
  if (aoti_torch_empty_strided(rank, sizes, strides, torch_dtype_code(dtype), device_.type,
                               device_.index, &handle)) {
    size_t bytes = element_size(dtype);
    for (int64_t axis = 0; axis < rank; ++axis) bytes *= sizes[axis];
    throw_failed_allocation(bytes);
  }
  return Tensor(handle);
}

// The stable ABI drops the allocator's own exception. Python turns the CUDA text back into
// torch.OutOfMemoryError, and batch-size finders look for these very words.
void Call::throw_failed_allocation(size_t bytes) const {
  const std::string amount = "torch_lrn_bn tried to allocate " + std::to_string(bytes) + " bytes";
  if (const char* fault = backend::kernels().device_fault()) {
    throw std::runtime_error("CUDA error: " + std::string(fault) +
                             ". It comes from earlier work, and showed when " + amount);
  }
  if (dense_.is_cpu()) {
    throw std::runtime_error("DefaultCPUAllocator: can't allocate memory: " + amount);
  }
  throw std::runtime_error("CUDA out of memory. " + amount + " on " + device_name(dense_));
}

void* Call::scratch(size_t bytes) {
  temporaries_.push_back(vector_output(static_cast<int64_t>(bytes), DType::kUInt8));
  return temporaries_.back().mutable_data_ptr();
}

void* Call::stream() const { return backend::current_stream(device_.index); }

int Call::threads() const { return static_cast<int>(torch::stable::get_num_threads()); }

MemoryAccess Call::memory_access() const {
  return backend::memory_access(dense_.numel() * element_size(dtype_), threads());
}

void Call::parallel_for(int64_t count, int64_t grain, Task task, void* closure) const {
  TORCH_ERROR_CODE_CHECK(torch_parallel_for(0, count, grain, task, closure));
}

}  // namespace lrn_bn::ops
