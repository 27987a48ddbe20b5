#include "core/kernels.h"

const lrn_bn::Kernels* torch_lrn_bn_kernels() {
  using namespace lrn_bn::entries;
  static constexpr lrn_bn::Kernels kTable{lrn,
                                          lrn_grad,
                                          moments,
                                          batch_norm,
                                          batch_norm_grad,
                                          update_running_stats,
                                          relu,
                                          relu_grad,
                                          device_fault,
                                          batch_norm_prelu,
                                          batch_norm_prelu_grad,
                                          group_norm,
                                          group_norm_grad,
                                          parameter_grads,
                                          checksum,
                                          pixel_norm,
                                          pixel_norm_grad,
                                          response_norm,
                                          response_norm_grad};
  return &kTable;
}
