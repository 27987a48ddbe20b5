// From dy to the sums, and to dx.
#include "cpu/norm_phases.h"

namespace lrn_bn::cpu {
namespace {

// Reads dy, and takes it back through the activation.
template <class T, Activation kActivation>
struct GradReader {
  using V = Vec<Compute<T>>;
  using Formulas = Activations<VectorMath<Compute<T>>>;
  static constexpr bool kMayReadY = output_tells_slope(kActivation, 0);

  // Never make one const: GCC then keeps it on the stack, and with AVX2 copies it by halves, which
  // doubles the time of a pass.
  struct Values {
    V centered, z, dy, dz;
  };

  // Where x is not needed, the same lines are read twice in its place.
  explicit GradReader(const GradTensors& tensors)
      : dy(static_cast<const T*>(tensors.dy)),
        x(static_cast<const T*>(tensors.x ? tensors.x : tensors.dy)),
        third(static_cast<const T*>(tensors.y ? tensors.y : tensors.side_input)),
        third_is_y(tensors.y != nullptr) {}

  template <class Place>
  LRN_BN_INLINE Values operator()(Place place, const V* coefficients) const {
    V centered = load(x, place) - coefficients[kMean];
    V z = fma(centered, coefficients[kGain], coefficients[kOffset]);
    if (LRN_BN_UNLIKELY(third != nullptr)) {
      const V other = load(third, place);
      z = kMayReadY && third_is_y ? other : z + other;
    }
    V gradient = load(dy, place);
    return {centered, z, gradient,
            Formulas::gradient(kActivation, gradient, z, coefficients[kLeak])};
  }

  const T* dy;
  const T* x;
  const T* third;  // y or the side input; may be null
  bool third_is_y;
};

// A frozen layer has no use for the sums, but is bound by memory with or without them.
template <class T, Activation kActivation, bool kOfSlopes = false>
struct SumsPass {
  using V = Vec<Compute<T>>;
  using Reader = GradReader<T, kActivation>;
  static constexpr int kFirstRow = first_row_for(kActivation);
  static constexpr int kCoefficients = kFactor + 1 - kFirstRow;
  static constexpr int kSums = 2 + kOfSlopes;
  static constexpr int kStreams = streams_for<T>(2);

  SumsPass(const GradTensors& tensors, const Destination<T>& dx, Compute<T>* stash)
      : read(tensors),
        stash(stash),
        dz(static_cast<T*>(tensors.dz)),
        dx(dx),
        writes(dz || dx.exists()) {}

  template <class Place>
  LRN_BN_INLINE void operator()(Place place, const V* coefficients, V* sums) const {
    auto values = read(place, coefficients);
    if (is_costly(kActivation) && stash != nullptr) store(stash, values.dz, place);
    if (LRN_BN_UNLIKELY(writes)) {
      if (dz != nullptr) store(dz, values.dz, place);
      if (dx.exists()) dx.store(values.dz * coefficients[kFactor], place);
    }
    sums[0] = sums[0] + keep(values.dz, place.lanes);
    sums[1] = fma(keep(values.dz, place.lanes), keep(values.centered, place.lanes), sums[1]);
    if constexpr (kOfSlopes) {
      sums[2] = sums[2] + keep(Reader::Formulas::slope_gradient(values.dy, values.z), place.lanes);
    }
  }

  Reader read;
  Compute<T>* stash;
  T* dz;
  Destination<T> dx;
  bool writes;
};

template <class V>
LRN_BN_INLINE V corrected_dx(V dz, V centered, const V* coefficients) {
  const V weighted = fma(dz, coefficients[kWeight], -coefficients[kMeanDz]);
  return fma(-centered, coefficients[kSlope], weighted) * coefficients[kFactor];
}

template <class T, Activation kActivation>
struct CorrectedDxPass {
  using V = Vec<Compute<T>>;
  static constexpr int kFirstRow = first_row_for(kActivation);
  static constexpr int kCoefficients = kAllCoefficients - kFirstRow;
  static constexpr int kSums = 0;
  static constexpr int kStreams = streams_for<T>(2);

  GradReader<T, kActivation> read;
  Destination<T> dx;

  template <class Place>
  LRN_BN_INLINE void operator()(Place place, const V* coefficients, V*) const {
    auto values = read(place, coefficients);
    dx.store(corrected_dx(values.dz, values.centered, coefficients), place);
  }
};

template <class T>
struct StashedDxPass {
  using V = Vec<Compute<T>>;
  static constexpr int kFirstRow = kMean;
  static constexpr int kCoefficients = kAllCoefficients - kFirstRow;
  static constexpr int kSums = 0;
  static constexpr int kStreams = streams_for<T>(2);

  const T* x;
  const Compute<T>* stash;
  Destination<T> dx;

  template <class Place>
  LRN_BN_INLINE void operator()(Place place, const V* coefficients, V*) const {
    const V centered = load(x, place) - coefficients[kMean];
    dx.store(corrected_dx(load(stash, place), centered, coefficients), place);
  }
};

}  // namespace

template <class T>
void sum_gradients(const TileWork<T>& work, const GradTensors& tensors, const SlabSums& sums,
                   bool of_slopes, Compute<T>* stash) {
  const auto run = [&](const auto& pass) { walk(work.tiling, work.tile, work.table, pass, &sums); };
  if (of_slopes)
    return run(SumsPass<T, Activation::kLeakyRelu, true>(tensors, work.result, nullptr));
  with_activation(tensors.activation, [&](auto activation) {
    run(SumsPass<T, activation()>(tensors, work.result, stash));
  });
}

template <class T>
void write_corrected_dx(const TileWork<T>& work, const GradTensors& tensors) {
  with_activation(tensors.activation, [&](auto activation) {
    const CorrectedDxPass<T, activation()> pass{GradReader<T, activation()>(tensors), work.result};
    walk(work.tiling, work.tile, work.table, pass);
  });
}

template <class T>
void write_corrected_dx(const TileWork<T>& work, const T* x, const Compute<T>* stash) {
  walk(work.tiling, work.tile, work.table, StashedDxPass<T>{x, stash, work.result});
}

#define LRN_BN_INSTANTIATE(T)                                                                \
  template void sum_gradients(const TileWork<T>&, const GradTensors&, const SlabSums&, bool, \
                              Compute<T>*);                                                  \
  template void write_corrected_dx(const TileWork<T>&, const GradTensors&);                  \
  template void write_corrected_dx(const TileWork<T>&, const T*, const Compute<T>*)

LRN_BN_INSTANTIATE(float);
LRN_BN_INSTANTIATE(double);
LRN_BN_INSTANTIATE(Float16);
LRN_BN_INSTANTIATE(BFloat16);

}  // namespace lrn_bn::cpu
