// From x to y.
#include "cpu/norm_phases.h"

namespace lrn_bn::cpu {
namespace {

template <class T, Activation kActivation>
struct ApplyPass {
  using V = Vec<Compute<T>>;
  using Formulas = Activations<VectorMath<Compute<T>>>;
  static constexpr int kFirstRow = first_row_for(kActivation);
  static constexpr int kCoefficients = kOffset + 1 - kFirstRow;
  static constexpr int kSums = 0;
  static constexpr int kStreams = streams_for<T>(2);

  const T* x;
  const T* side_input;  // may be null
  Destination<T> y;

  // Backward finds z by the same operations, so that both agree on the side of a kink.
  template <class Place>
  LRN_BN_INLINE void operator()(Place place, const V* coefficients, V*) const {
    V z = fma(load(x, place) - coefficients[kMean], coefficients[kGain], coefficients[kOffset]);
    if (LRN_BN_UNLIKELY(side_input != nullptr)) z = z + load(side_input, place);
    y.store(Formulas::value(kActivation, z, coefficients[kLeak]), place);
  }
};

}  // namespace

template <class T>
void write_output(const TileWork<T>& work, const OutputTensors& tensors) {
  with_activation(tensors.activation, [&](auto activation) {
    const ApplyPass<T, activation()> pass{static_cast<const T*>(tensors.x),
                                          static_cast<const T*>(tensors.side_input), work.result};
    walk(work.tiling, work.tile, work.table, pass);
  });
}

template void write_output(const TileWork<float>&, const OutputTensors&);
template void write_output(const TileWork<double>&, const OutputTensors&);
template void write_output(const TileWork<Float16>&, const OutputTensors&);
template void write_output(const TileWork<BFloat16>&, const OutputTensors&);

}  // namespace lrn_bn::cpu
