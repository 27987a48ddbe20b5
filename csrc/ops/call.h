// One run of an op: selects the device, brings inputs to the main tensor's layout, allocates, and
// keeps temporaries alive until the kernels are enqueued.
#pragma once

#include <torch/csrc/stable/accelerator.h>

#include <vector>

#include "core/kernels.h"
#include "ops/tensor_info.h"

namespace lrn_bn::ops {

class Call final : public Context {
 public:
  // `main` must outlive the call. A dense one is read in place, any other is copied once.
  Call(const Tensor& main, DType dtype);

  const void* main_data() const { return dense_.const_data_ptr(); }
  Extent extent(int64_t channel_dim) const;

  // Makes sure that the samples lie one after another, by a copy if need be. Call it first.
  void put_samples_apart();
  // Of the main tensor, which must not be empty, once its samples are apart.
  Extent sample_extent(int64_t channel_dim) const;
  // An output, with the strides that it would have had without put_samples_apart.
  Tensor as_given(const Tensor& output) const;

  // The data of a tensor of the main one's shape, in the main one's layout.
  const void* input(const Tensor& tensor);
  const void* input(const OptionalTensor& tensor) { return tensor ? input(*tensor) : nullptr; }

  // A new tensor with the strides of torch.empty_like(main).
  Tensor output() { return output(dtype_); }
  Tensor output(DType dtype);
  Tensor vector_output(int64_t size, DType dtype) const;
  Tensor matrix_output(int64_t rows, int64_t columns, DType dtype) const;
  Tensor scalar_output(DType dtype) const;
  // With the parameter's shape and dtype; for a missing one, so many values of the compute type.
  Tensor gradient_for(const OptionalTensor& parameter, int64_t size) const;

  void* scratch(size_t bytes) override;
  void* stream() const override;
  int threads() const override;
  MemoryAccess memory_access() const override;
  void parallel_for(int64_t count, int64_t grain, Task task, void* closure) const override;

 private:
  Tensor allocate(int64_t rank, const int64_t* sizes, const int64_t* strides, DType dtype) const;
  [[noreturn]] void throw_failed_allocation(size_t bytes) const;

  Device device_;
  DType dtype_;
  std::optional<torch::stable::accelerator::DeviceGuard> guard_;
  Tensor dense_;
  OptionalTensor given_;  // what dense_ was, if its samples were not apart
  std::vector<Tensor> temporaries_;
};

}  // namespace lrn_bn::ops
