// The boundary between the ops, which see torch, and the kernels, which do not.
#pragma once

#include <cstddef>

#include "core/args.h"

#define LRN_BN_EXPORT extern "C" __attribute__((visibility("default")))

namespace lrn_bn {

// How CPU loops reach memory. No choice changes a bit of the results.
struct MemoryAccess {
  bool prefetches = true;        // in software
  bool bypasses_caches = false;  // when writing an output
};

// What one call may use of its device.
class Context {
 public:
  using Task = void (*)(int64_t begin, int64_t end, void* closure);

  // Uninitialised device memory, aligned to 64 bytes, valid for the work this call enqueues.
  // Not for use inside parallel_for.
  virtual void* scratch(size_t bytes) = 0;
  // The cudaStream_t to launch on; null on the CPU.
  virtual void* stream() const = 0;
  virtual int threads() const = 0;
  virtual MemoryAccess memory_access() const { return {}; }
  // Splits [0, count) into at most one range a thread, each of about `grain` or more.
  virtual void parallel_for(int64_t count, int64_t grain, Task task, void* closure) const = 0;

 protected:
  ~Context() = default;
};

// Kernels report a failure by throwing std::runtime_error.
struct Kernels {
  void (*lrn)(const LrnArgs&, Context&);
  void (*lrn_grad)(const LrnGradArgs&, Context&);
  void (*moments)(const MomentsArgs&, Context&);
  void (*batch_norm)(const BatchNormArgs&, Context&);
  void (*batch_norm_grad)(const BatchNormGradArgs&, Context&);
  void (*update_running_stats)(const RunningStatsArgs&, Context&);
  void (*relu)(const ReluArgs&, Context&);
  void (*relu_grad)(const ReluGradArgs&, Context&);
  // What has left the device unusable, or null.
  const char* (*device_fault)();
  // These two take `slopes`.
  void (*batch_norm_prelu)(const BatchNormArgs&, Context&);
  void (*batch_norm_prelu_grad)(const BatchNormGradArgs&, Context&);
  void (*group_norm)(const GroupNormArgs&, Context&);
  void (*group_norm_grad)(const GroupNormGradArgs&, Context&);
  void (*parameter_grads)(const ParameterGradsArgs&, Context&);
  void (*checksum)(const ChecksumArgs&, Context&);
  void (*pixel_norm)(const PixelNormArgs&, Context&);
  void (*pixel_norm_grad)(const PixelNormGradArgs&, Context&);
  void (*response_norm)(const ResponseNormArgs&, Context&);
  void (*response_norm_grad)(const ResponseNormGradArgs&, Context&);
};

// The table's entries, which each kernel library defines: one an instruction set, and one for CUDA.
namespace entries {

void lrn(const LrnArgs& args, Context& context);
void lrn_grad(const LrnGradArgs& args, Context& context);
void moments(const MomentsArgs& args, Context& context);
void batch_norm(const BatchNormArgs& args, Context& context);
void batch_norm_grad(const BatchNormGradArgs& args, Context& context);
void update_running_stats(const RunningStatsArgs& args, Context& context);
void relu(const ReluArgs& args, Context& context);
void relu_grad(const ReluGradArgs& args, Context& context);
const char* device_fault();
void batch_norm_prelu(const BatchNormArgs& args, Context& context);
void batch_norm_prelu_grad(const BatchNormGradArgs& args, Context& context);
void group_norm(const GroupNormArgs& args, Context& context);
void group_norm_grad(const GroupNormGradArgs& args, Context& context);
void parameter_grads(const ParameterGradsArgs& args, Context& context);
void checksum(const ChecksumArgs& args, Context& context);
void pixel_norm(const PixelNormArgs& args, Context& context);
void pixel_norm_grad(const PixelNormGradArgs& args, Context& context);
void response_norm(const ResponseNormArgs& args, Context& context);
void response_norm_grad(const ResponseNormGradArgs& args, Context& context);

}  // namespace entries
}  // namespace lrn_bn

LRN_BN_EXPORT const lrn_bn::Kernels* torch_lrn_bn_kernels();
