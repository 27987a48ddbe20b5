#include "cuda/sweep.cuh"
#include "cuda/table_passes.cuh"

namespace lrn_bn::cuda {
namespace {

template <class T, template <class> class Pass>
Partials<Compute<T>> run(const Pass<T>& pass, Sweep kind, Context& context) {
  const Extent& extent = pass.tabled.sample;
  const auto none = no_partials<Compute<T>>(extent.channels);
  return sweep(extent, pass, kind, none, context, pass.tabled.samples);
}

}  // namespace

template <class T>
void write_output(const Tabled<T>& tabled, const OutputTensors& tensors, Context& context) {
  run(output_pass(tabled, tensors), Sweep::kBackwards, context);
}

template <class T>
Partials<Compute<T>> sum_gradients(const Tabled<T>& tabled, const GradTensors& tensors,
                                   bool of_slopes, Context& context) {
  return run(sums_pass(tabled, tensors, of_slopes), Sweep::kSumming, context);
}

template <class T>
void write_corrected_dx(const Tabled<T>& tabled, const GradTensors& tensors, Context& context) {
  run(dx_pass(tabled, tensors), Sweep::kBackwards, context);
}

#define LRN_BN_INSTANTIATE(T)                                                             \
  template void write_output(const Tabled<T>&, const OutputTensors&, Context&);           \
  template Partials<Compute<T>> sum_gradients(const Tabled<T>&, const GradTensors&, bool, \
                                              Context&);                                  \
  template void write_corrected_dx(const Tabled<T>&, const GradTensors&, Context&)

LRN_BN_INSTANTIATE(float);
LRN_BN_INSTANTIATE(double);
LRN_BN_INSTANTIATE(Float16);
LRN_BN_INSTANTIATE(BFloat16);
LRN_BN_INSTANTIATE(Widened<Float16>);
LRN_BN_INSTANTIATE(Widened<BFloat16>);

}  // namespace lrn_bn::cuda
