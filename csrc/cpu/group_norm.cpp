// Group norm and GRN, forward and backward, as batch norm's phases on one piece after another.
#include "core/group.h"
#include "core/response.h"
#include "cpu/group_pieces.h"
#include "cpu/moments_taker.h"
#include "cpu/norm_phases.h"

namespace lrn_bn::cpu {
namespace {

struct Alone {
  static constexpr int64_t kSize = 1;

  int64_t first() const { return 0; }
  double sum(double value) const { return value; }
};

template <class From, class To>
LRN_BN_HOT_LOOP void convert(const From* from, To* to, int64_t size) {
  for_each_vector<Compute<To>>(
      size, [=](int64_t i, auto lanes) { store(to + i, load(from + i, lanes), lanes); });
}

// A piece's working memory, and the threads that work on it.
template <class T>
struct PieceWork {
  using F = Compute<T>;

  PieceWork(const Piece& piece, const T* x, const Context& context, const Context* threads)
      : piece(piece),
        x(x),
        context(context),
        threads(threads),
        tiling(piece.extent, sizeof(T), context),
        table(kAllCoefficients, piece.extent.channels),
        share(tiling, {0, tiling.bands()}, threads) {}

  T* own(const void* data) const {
    return data ? static_cast<T*>(const_cast<void*>(data)) + piece.first_element : nullptr;
  }

  // Calls body(group, first), where `first` is the group's first channel in the piece.
  template <template <class> class Kind, class Body>
  void for_groups(const GroupNorm& norm, Body body) const {
    for (int64_t index = piece.groups.begin; index < piece.groups.end; ++index) {
      Kind<F> group(norm, index);
      body(group, (index - piece.groups.begin) * group.size());
    }
  }

  template <class Kind>
  void set_normalizers(const Kind& group, int64_t first) const {
    for (int64_t c = 0; c < group.size(); ++c) {
      set_normalizer(table, first + c, group.normalizer(c));
      table[kLeak][first + c] = group.leak(c);
      table[kFactor][first + c] = group.factor();
    }
  }

  template <class Phase>
  void write_result(T* data, Phase phase) const {
    const Destination<T> result(data, tiling.run(), context);
    share.for_tiles_backwards([&](const Tile& tile) {
      phase(TileWork<T>{tiling, tile, table, result});
      if (threads != nullptr) result.finish();
    });
  }

  const Piece& piece;
  const T* const x;  // the piece's own
  const Context& context;
  const Context* const threads;
  const Tiling tiling;
  const ChannelTable<F> table;
  const Share share;
};

// For a costly activation, where dz stays in cache. It changes no bit.
template <class T>
bool stashes_dz(const PieceWork<T>& work, const GradTensors& tensors) {
  constexpr int64_t kMostElementsAThread = 1 << 20;
  const int64_t room = kMostElementsAThread * (work.threads ? work.threads->threads() : 1);
  return is_costly(tensors.activation) && !rereads_dz<T>(tensors) &&
         work.piece.extent.size() <= room;
}

template <template <class> class Kind, class T>
void take_statistics(const GroupNormArgs& args, const PieceWork<T>& work) {
  const MomentsTaker<T> taker(work.tiling, work.table, work.x);
  taker.take(work.share);
  work.template for_groups<Kind>(args.norm, [&](auto& group, int64_t first) {
    group.take_statistics(args, &taker[first], Alone{});
    work.set_normalizers(group, first);
  });
}

template <template <class> class Kind, class T>
void read_statistics(const GroupNorm& norm, const PieceWork<T>& work) {
  work.template for_groups<Kind>(norm, [&](auto& group, int64_t first) {
    group.read_statistics(Alone{});
    work.set_normalizers(group, first);
  });
}

template <template <class> class Kind, class T>
void forward(const GroupNormArgs& args, const PieceWork<T>& work) {
  const OutputTensors& all = args.tensors;
  const OutputTensors tensors{all.activation, work.x, work.own(all.side_input), nullptr};
  args.variance ? take_statistics<Kind>(args, work) : read_statistics<Kind>(args.norm, work);
  work.write_result(work.own(all.y), [&](const TileWork<T>& tile) { write_output(tile, tensors); });
}

// Once the table has the normalizers.
template <template <class> class Kind, class T>
void backward(const GroupNormGradArgs& args, const PieceWork<T>& work, T* dx) {
  const GradTensors& all = args.tensors;
  const GradTensors tensors{all.activation,           work.own(all.dy), work.x, work.own(all.y),
                            work.own(all.side_input), work.own(all.dz), nullptr};
  const bool stashes = stashes_dz(work, tensors);
  const Buffer<Compute<T>> buffer(stashes ? work.piece.extent.size() : 0);
  Compute<T>* const stash = stashes ? buffer.data() : nullptr;
  const SlabSums sums(work.tiling, args.slope_terms ? 3 : 2);
  work.share.for_tiles([&](const Tile& tile) {
    sum_gradients<T>({work.tiling, tile, work.table, {}}, tensors, sums, args.slope_terms, stash);
  });
  const SumRows totals = sums.total({0, work.tiling.extent().channels});
  double* const terms[] = {args.offset_terms, args.scale_terms, args.slope_terms};
  work.template for_groups<Kind>(args.norm, [&](auto& group, int64_t first) {
    for (int s = 0; s < kMostSums && terms[s] != nullptr; ++s) {
      std::copy_n(totals[s] + first, group.size(), terms[s] + group.first_channel());
    }
    group.read_statistics(Alone{});
    group.finish_grad_sums(args, Alone{}, [&](int64_t c, const auto& correction, auto weight) {
      set_correction(work.table, first + c, correction, weight);
    });
  });
  const GradTensors second = for_second_pass<T>(tensors);
  work.write_result(dx, [&](const TileWork<T>& tile) {
    stashes ? write_corrected_dx<T>(tile, work.x, stash) : write_corrected_dx(tile, second);
  });
}

// Calls body(work, dx) for each piece. No rule of the CPU's autocast widens a norm, so that has no
// loops of its own: it converts a piece at a time.
template <class Body>
void for_each_piece(const GroupNorm& norm, const void* x, void* dx, const Context& context,
                    Body body) {
  with_float_types(norm.dtype, norm.widens, [&](auto of_x, auto element) {
    using X = decltype(of_x);
    using T = decltype(element);
    const auto work = [&](const Piece& piece, const Context* threads) {
      const X* const own_x = static_cast<const X*>(x) + piece.first_element;
      X* const own_dx = dx ? static_cast<X*>(dx) + piece.first_element : nullptr;
      if constexpr (std::is_same_v<X, T>) {
        body(PieceWork<T>(piece, own_x, context, threads), own_dx);
      } else {
        const int64_t size = piece.extent.size();
        const Buffer<T> wide_x(size), wide_dx(dx ? size : 0);
        convert(own_x, wide_x.data(), size);
        body(PieceWork<T>(piece, wide_x.data(), context, threads), wide_dx.data());
        if (dx) convert(wide_dx.data(), own_dx, size);
      }
    };
    Pieces(norm.groups).for_each(context, sizeof(T), work, finish_bypassing_stores);
  });
}

}  // namespace
}  // namespace lrn_bn::cpu

namespace lrn_bn::entries {

void group_norm(const GroupNormArgs& args, Context& context) {
  cpu::for_each_piece(args.norm, args.tensors.x, nullptr, context,
                      [&](const auto& work, auto) { cpu::forward<Group>(args, work); });
}

void group_norm_grad(const GroupNormGradArgs& args, Context& context) {
  cpu::for_each_piece(args.norm, args.tensors.x, args.tensors.dx, context,
                      [&](const auto& work, auto dx) {
                        cpu::read_statistics<Group>(args.norm, work);
                        cpu::backward<Group>(args, work, dx);
                      });
}

void response_norm(const GroupNormArgs& args, Context& context) {
  cpu::for_each_piece(args.norm, args.tensors.x, nullptr, context,
                      [&](const auto& work, auto) { cpu::forward<Response>(args, work); });
}

void response_norm_grad(const ResponseNormGradArgs& args, Context& context) {
  const GradTensors& tensors = args.gradients.tensors;
  cpu::for_each_piece(args.gradients.norm, tensors.x, tensors.dx, context,
                      [&](const auto& work, auto dx) {
                        cpu::take_statistics<Response>(args.statistics, work);
                        cpu::backward<Response>(args.gradients, work, dx);
                      });
}

void parameter_grads(const ParameterGradsArgs& args, Context&) {
  for (const ParameterGrad& grad : args.grads) {
    if (grad.size == 0) continue;
    const cpu::Buffer<double> totals(grad.size);
    std::fill_n(totals.data(), grad.size, 0.0);
    for (int64_t first = 0; first < args.terms; first += grad.size) {
      for (int64_t i = 0; i < grad.size; ++i) totals[i] += grad.terms[first + i];
    }
    for (int64_t i = 0; i < grad.size; ++i) grad.values.set(i, totals[i]);
  }
}

}  // namespace lrn_bn::entries
