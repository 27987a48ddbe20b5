// Group norm, forward and backward, as batch norm's phases on one piece after another.
#include "core/group.h"
#include "cpu/moments_taker.h"
#include "cpu/piece_work.h"

namespace lrn_bn::cpu {
namespace {

struct Alone {
  static constexpr int64_t kSize = 1;

  int64_t first() const { return 0; }
  double sum(double value) const { return value; }
};

// Calls body(group, first), where `first` is the group's first channel in the piece.
template <class T, class Body>
void for_groups(const GroupNorm& norm, const PieceWork<T>& work, Body body) {
  const Range groups = work.piece.groups;
  for (int64_t index = groups.begin; index < groups.end; ++index) {
    Group<Compute<T>> group(norm, index);
    body(group, (index - groups.begin) * group.size());
  }
}

template <class F>
void set_normalizers(const ChannelTable<F>& table, const Group<F>& group, int64_t first) {
  for (int64_t c = 0; c < group.size(); ++c) {
    set_normalizer(table, first + c, group.normalizer(c));
    table[kLeak][first + c] = group.leak(c);
    table[kFactor][first + c] = group.factor();
  }
}

// For a costly activation, where dz stays in cache. It changes no bit.
template <class T>
bool stashes_dz(const PieceWork<T>& work, const GradTensors& tensors) {
  constexpr int64_t kMostElementsAThread = 1 << 20;
  const int64_t room = kMostElementsAThread * (work.threads ? work.threads->threads() : 1);
  return is_costly(tensors.activation) && !rereads_dz<T>(tensors) &&
         work.piece.extent.size() <= room;
}

template <class T>
void take_statistics(const GroupNormArgs& args, const PieceWork<T>& work) {
  const MomentsTaker<T> taker(work.tiling, work.table, work.x);
  taker.take(work.share);
  for_groups(args.norm, work, [&](auto& group, int64_t first) {
    group.take_statistics(args, &taker[first], Alone{});
    set_normalizers(work.table, group, first);
  });
}

template <class T>
void read_statistics(const GroupNorm& norm, const PieceWork<T>& work) {
  for_groups(norm, work, [&](auto& group, int64_t first) {
    group.read_statistics(Alone{});
    set_normalizers(work.table, group, first);
  });
}

template <class T>
void forward(const GroupNormArgs& args, const PieceWork<T>& work) {
  const OutputTensors& all = args.tensors;
  const OutputTensors tensors{all.activation, work.x, work.own(all.side_input), nullptr};
  args.variance ? take_statistics(args, work) : read_statistics(args.norm, work);
  work.write_result(work.own(all.y), [&](const TileWork<T>& tile) { write_output(tile, tensors); });
}

template <class T>
void backward(const GroupNormGradArgs& args, const PieceWork<T>& work, T* dx) {
  read_statistics(args.norm, work);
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
  for_groups(args.norm, work, [&](auto& group, int64_t first) {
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

}  // namespace
}  // namespace lrn_bn::cpu

namespace lrn_bn::entries {

void group_norm(const GroupNormArgs& args, Context& context) {
  cpu::for_each_piece(args.norm, args.tensors.x, nullptr, context,
                      [&](const auto& work, auto) { cpu::forward(args, work); });
}

void group_norm_grad(const GroupNormGradArgs& args, Context& context) {
  cpu::for_each_piece(args.norm, args.tensors.x, args.tensors.dx, context,
                      [&](const auto& work, auto dx) { cpu::backward(args, work, dx); });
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
