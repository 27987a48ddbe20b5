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

template void write_output(const Tabled<float>&, const OutputTensors&, Context&);
template Partials<Compute<float>> sum_gradients(const Tabled<float>&, const GradTensors&, bool,
                                                Context&);
template void write_corrected_dx(const Tabled<float>&, const GradTensors&, Context&);
template void write_output(const Tabled<double>&, const OutputTensors&, Context&);
template Partials<Compute<double>> sum_gradients(const Tabled<double>&, const GradTensors&, bool,
                                                 Context&);
template void write_corrected_dx(const Tabled<double>&, const GradTensors&, Context&);
template void write_output(const Tabled<Float16>&, const OutputTensors&, Context&);
template Partials<Compute<Float16>> sum_gradients(const Tabled<Float16>&, const GradTensors&, bool,
                                                  Context&);
template void write_corrected_dx(const Tabled<Float16>&, const GradTensors&, Context&);
template void write_output(const Tabled<BFloat16>&, const OutputTensors&, Context&);
template Partials<Compute<BFloat16>> sum_gradients(const Tabled<BFloat16>&, const GradTensors&,
                                                   bool, Context&);
template void write_corrected_dx(const Tabled<BFloat16>&, const GradTensors&, Context&);

}  // namespace lrn_bn::cuda
