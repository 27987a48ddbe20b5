// LRN on a few rows at a time, staged in a buffer where zeros separate the rows.
#include <vector>

#include "cpu/lrn_formula.h"
#include "cpu/lrn_layouts.h"
#include "cpu/runtime.h"
#include "cpu/simd/destination.h"

namespace lrn_bn::cpu {
namespace {

constexpr int64_t kBatchBytes = 2048;

// Where rows lie in the tensor and in a staging buffer. Neighbouring channels are `step` apart.
template <class F>
struct RowLayout {
  RowLayout(const Extent& extent, const LrnParameters& p)
      : step(extent.inner),
        length(extent.channels * step),
        gap(round_up(std::max(p.before, p.after) * step, kLanes<F>)),
        pitch(round_up(length, kLanes<F>) + gap),
        batch(std::min(ceil_div(kBatchBytes, length * sizeof(F)), extent.outer)) {}

  int64_t step, length, gap, pitch, batch;
};

// Window sums over staged rows. A small window is added directly. For a large one, level k holds
// the sums of 4^k neighbours, and the window is a few terms from each level.
template <class F>
class WindowSums {
 public:
  // Sums the terms of one window.
  struct Reader {
    const F* origin;
    const int64_t* terms;
    int64_t count;
    bool is_five_wide;

    Vec<F> operator()(int64_t i) const {
      const F* p = origin + i;
      if (LRN_BN_LIKELY(is_five_wide))
        return (load(p - 2) + load(p + 2)) + (load(p - 1) + load(p + 1)) + load(p);
      Vec<F> even = load(p + terms[0]), odd{};
      for (int64_t t = 1; t < count; t += 2) {
        odd = odd + load(p + terms[t]);
        even = even + load(p + terms[t + 1]);
      }
      return even + odd;
    }
  };

  WindowSums(const RowLayout<F>& layout, int64_t before, int64_t after)
      : layout_(layout),
        top_level_(top_level(before + after + 1)),
        level_size_(2 * layout.gap + layout.batch * layout.pitch + 2 * kLanes<F>),
        values_((top_level_ + 2) * level_size_),
        is_five_wide_(before == 2 && after == 2 && layout.step == 1) {
    std::fill_n(values_.data(), (top_level_ + 2) * level_size_, F{0});
    int64_t next = -before;
    for (int level = top_level_; level >= 0; --level) {
      for (const int64_t span = int64_t{1} << 2 * level; next + span <= after + 1; next += span) {
        terms_.push_back(level * level_size_ + next * layout.step);
      }
    }
    // The reader takes an odd number of terms. The level after the last stays zero.
    if (terms_.size() % 2 == 0) terms_.push_back((top_level_ + 1) * level_size_);
  }

  // Lanes past the end of the row must be written as zeros.
  F* row(int64_t index) const { return values_.data() + layout_.gap + index * layout_.pitch; }

  void build_levels(int64_t rows) const {
    const int64_t size = layout_.gap + rows * layout_.pitch;
    for (int level = 0; level < top_level_; ++level) {
      const F* from = values_.data() + level * level_size_;
      F* to = values_.data() + (level + 1) * level_size_;
      const int64_t apart = layout_.step << 2 * level;
      for (int64_t i = 0; i < size; i += kLanes<F>) {
        const F* p = from + i;
        store(to + i, (load(p) + load(p + apart)) + (load(p + 2 * apart) + load(p + 3 * apart)));
      }
    }
  }

  Reader reader(int64_t index) const {
    return {row(index), terms_.data(), static_cast<int64_t>(terms_.size()), is_five_wide_};
  }

 private:
  static int top_level(int64_t window) {
    int level = 0;
    while (window >> 2 * level > 11) ++level;
    return level;
  }

  RowLayout<F> layout_;
  int top_level_;
  int64_t level_size_;
  Buffer<F> values_;
  bool is_five_wide_;  // the usual window, whose offsets are then constants
  std::vector<int64_t> terms_;
};

template <class T, class F>
void stage_squares(const T* x, int64_t rows, int64_t length, const WindowSums<F>& squares) {
  for (int64_t r = 0; r < rows; ++r, x += length) {
    F* staged = squares.row(r);
    for_each_vector<F>(length, [&](int64_t i, auto lanes) {
      const Vec<F> value = load(x + i, lanes);
      store(staged + i, value * value);
    });
  }
  squares.build_levels(rows);
}

template <class T, class Formula, class F = Compute<T>>
LRN_BN_HOT_LOOP void forward_rows(const LrnArgs& args, const RowLayout<F> layout,
                                  const Formula formula, const Destination<T> y, int64_t begin,
                                  int64_t end) {
  const WindowSums<F> squares(layout, args.parameters.before, args.parameters.after);
  const int64_t length = layout.length, ahead = layout.batch * length;
  for (int64_t first = begin; first < end; first += layout.batch) {
    const int64_t rows = std::min(layout.batch, end - first);
    const T* x = static_cast<const T*>(args.x) + first * length;
    stage_squares(x, rows, length, squares);
    for (int64_t r = 0; r < rows; ++r, x += length) {
      const int64_t at = (first + r) * length;
      const auto sum = squares.reader(r);
      for_each_vector<F>(length, [&](int64_t i, auto lanes) {
        prefetch(x, i + ahead);
        Vec<F> own = load(x + i, lanes);
        y.store(own * formula.powers(sum(i), own, lanes).power,
                Place<decltype(lanes)>{at + i, at + i + ahead, lanes});
      });
    }
  }
  y.finish();
}

template <class T, class Formula, class F = Compute<T>>
LRN_BN_HOT_LOOP void backward_rows(const LrnGradArgs& args, const RowLayout<F> layout,
                                   const Formula formula, const Destination<T> dx, int64_t begin,
                                   int64_t end) {
  using V = Vec<F>;
  const WindowSums<F> squares(layout, args.parameters.before, args.parameters.after);
  const WindowSums<F> terms(layout, args.parameters.after, args.parameters.before);
  const Buffer<F> directs(layout.batch * layout.pitch);  // dy * N^-beta
  const int64_t length = layout.length, ahead = layout.batch * length;
  const auto *x = static_cast<const T*>(args.x), *dy = static_cast<const T*>(args.dy);
  const auto* y = static_cast<const T*>(args.y);
  for (int64_t first = begin; first < end; first += layout.batch) {
    const int64_t rows = std::min(layout.batch, end - first);
    stage_squares(x + first * length, rows, length, squares);
    for (int64_t r = 0; r < rows; ++r) {
      const int64_t at = (first + r) * length;
      const auto sum = squares.reader(r);
      F *term = terms.row(r), *direct = &directs[r * layout.pitch];
      for_each_vector<F>(length, [&](int64_t i, auto lanes) {
        prefetch_all(at + i + ahead, x, dy);
        V own = load(x + at + i, lanes), gradient = load(dy + at + i, lanes);
        Powers<F> powers = formula.powers(sum(i), own, lanes);
        V scaled = gradient * powers.power, product = scaled * own;
        store(direct + i, scaled);
        if (LRN_BN_UNLIKELY(y != nullptr)) product = gradient * load(y + at + i, lanes);
        store(term + i, product * powers.reciprocal);
      });
    }
    terms.build_levels(rows);
    for (int64_t r = 0; r < rows; ++r) {
      const int64_t at = (first + r) * length;
      const auto spread = terms.reader(r);
      const F* direct = &directs[r * layout.pitch];
      for_each_vector<F>(length, [&](int64_t i, auto lanes) {
        dx.store(formula.input_gradient(load(direct + i), load(x + at + i, lanes), spread(i)),
                 Place<decltype(lanes)>{at + i, at + i + ahead, lanes});
      });
    }
  }
  dx.finish();
}

}  // namespace

bool lrn_by_rows(const LrnArgs& args, Context& context) {
  return with_formula(args.dtype, args.parameters, [&](auto element, const auto& formula) {
    using T = decltype(element);
    const RowLayout<Compute<T>> layout(args.extent, args.parameters);
    parallel_for(context, args.extent.outer, 2 * layout.pitch, [&](int64_t begin, int64_t end) {
      forward_rows<T>(args, layout, formula, {args.y, layout.length, context}, begin, end);
    });
  });
}

bool lrn_grad_by_rows(const LrnGradArgs& args, Context& context) {
  return with_formula(args.dtype, args.parameters, [&](auto element, const auto& formula) {
    using T = decltype(element);
    const RowLayout<Compute<T>> layout(args.extent, args.parameters);
    parallel_for(context, args.extent.outer, 2 * layout.pitch, [&](int64_t begin, int64_t end) {
      backward_rows<T>(args, layout, formula, {args.dx, layout.length, context}, begin, end);
    });
  });
}

}  // namespace lrn_bn::cpu
