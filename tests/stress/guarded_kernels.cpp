// Checks a CPU kernel library on random shapes without torch, so that it also runs under qemu-user.
// Every tensor touches an unreadable page, which catches the masked accesses that ASan cannot see.
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>
#include <tuple>
#include <vector>

#include "core/kernels.h"

namespace {

using namespace lrn_bn;
using Values = std::vector<double>;

std::mt19937 generator(7);

template <class T>
T pick(std::initializer_list<T> choices) {
  return choices.begin()[generator() % choices.size()];
}

// Runs three "threads" one after another.
class SerialContext final : public Context {
  void* scratch(size_t) override { std::abort(); }
  void* stream() const override { return nullptr; }
  int threads() const override { return 3; }
  MemoryAccess memory_access() const override { return access; }
  void parallel_for(int64_t count, int64_t, Task task, void* closure) const override {
    for (int64_t begin = 0, step = ceil_div(count, 3); begin < count; begin += step) {
      task(begin, std::min(begin + step, count), closure);
    }
  }

 public:
  MemoryAccess access;
} context;

// Random values that begin just after, or end just before, a guard page.
struct Guarded : ChannelVector {
  Guarded(int64_t size, DType type) {
    const int64_t page = sysconf(_SC_PAGESIZE);
    int64_t bytes = 0;
    with_float_type(type, [&](auto element) { bytes = size * sizeof(element); });
    const int64_t usable = round_up(bytes, page);
    mapped = usable + 2 * page;
    base = static_cast<char*>(mmap(nullptr, mapped, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    mprotect(base + page, usable, PROT_READ | PROT_WRITE);
    data = base + page + pick<int64_t>({0, usable - bytes});
    dtype = type;
    for (int64_t i = 0; i < size; ++i) set(i, generator() % 4001 / 1000.0 - 2);
  }
  Guarded(const Guarded&) = delete;
  ~Guarded() { munmap(base, mapped); }

  double operator[](int64_t i) const { return get(i); }

  char* base;
  int64_t mapped;
};

void expect(const char* what, const Extent& extent, const Guarded& actual, const Values& expected) {
  const double rounding[] = {0, 0, 0x1p-11, 0x1p-8};  // by DType
  const double computing = actual.dtype == DType::kFloat64 ? 1e-12 : 1e-5;
  double largest = 1;
  for (const double value : expected) largest = std::max(largest, std::fabs(value));
  for (size_t i = 0; i < expected.size(); ++i) {
    const double allowed =
        rounding[int(actual.dtype)] * std::fabs(expected[i]) + computing * largest;
    if (std::fabs(actual[i] - expected[i]) <= allowed) continue;
    std::printf("%s, dtype %d, (%ld, %ld, %ld), element %zu: got %g, expected %g\n", what,
                int(actual.dtype), extent.outer, extent.channels, extent.inner, i, actual[i],
                expected[i]);
    std::exit(1);
  }
}

int64_t channel_of(const Extent& extent, int64_t i) { return i / extent.inner % extent.channels; }

void check_lrn(const Kernels& kernels, const Extent& extent, DType dtype) {
  const int64_t size = extent.size();
  const auto radius = [&] { return std::min(pick<int64_t>({0, 2, 7, 40}), extent.channels - 1); };
  const LrnParameters p{radius(), radius(), 2, 0.1, pick({0.5, 0.75, 1.0, 0.6})};
  const Guarded x(size, dtype), dy(size, dtype), y(size, dtype), dx(size, dtype);
  kernels.lrn({extent, dtype, p, x.data, y.data}, context);
  kernels.lrn_grad({extent, dtype, p, dy.data, x.data, nullptr, dx.data}, context);

  Values expected_y(size), expected_dx(size);
  for (int64_t i = 0; i < size; ++i) {
    const int64_t c = channel_of(extent, i);
    const int64_t first = i - std::min(p.before, c) * extent.inner;
    const int64_t last = i + std::min(p.after, extent.channels - 1 - c) * extent.inner;
    double n = p.bias;
    for (int64_t k = first; k <= last; k += extent.inner) n += p.alpha * x[k] * x[k];
    expected_y[i] = x[i] * std::pow(n, -p.beta);
    expected_dx[i] += dy[i] * std::pow(n, -p.beta);
    const double term = 2 * p.alpha * p.beta * dy[i] * expected_y[i] / n;
    for (int64_t k = first; k <= last; k += extent.inner) expected_dx[k] -= x[k] * term;
  }
  expect("lrn", extent, y, expected_y);
  expect("lrn_grad", extent, dx, expected_dx);
}

// With a side input and ReLU, which takes in every tensor that batch norm can touch.
void check_batch_norm(const Kernels& kernels, const Extent& extent, DType dtype) {
  const int64_t size = extent.size(), channels = extent.channels;
  const DType wide = dtype == DType::kFloat64 ? dtype : DType::kFloat32;
  const Guarded x(size, dtype), side(size, dtype), dy(size, dtype);
  const Guarded y(size, dtype), dz(size, dtype), dx(size, dtype);
  const Guarded scale(channels, wide), offset(channels, wide), unused(channels, wide);
  const Guarded mean(channels, wide), variance(channels, wide), scale_grad(channels, wide);
  const double epsilon = 0.1, n = extent.values_per_channel();
  kernels.batch_norm({extent,
                      dtype,
                      Activation::kRelu,
                      Statistics::kOfBatch,
                      epsilon,
                      1,
                      x.data,
                      side.data,
                      y.data,
                      scale,
                      offset,
                      {},
                      {},
                      unused,
                      unused,
                      mean,
                      variance},
                     context);
  kernels.batch_norm_grad(
      {extent, dtype, Activation::kRelu, GradPhases::kTraining, epsilon, dy.data, x.data, y.data,
       dz.data, dx.data, scale, offset, mean, variance, scale_grad, unused},
      context);

  Values mu(channels), var(channels), sum_dz(channels), sum_dz_xh(channels);
  Values xh(size), expected_y(size), expected_dz(size), expected_dx(size);
  const auto for_elements = [&](auto body) {
    for (int64_t i = 0; i < size; ++i) body(i, channel_of(extent, i));
  };
  for_elements([&](int64_t i, int64_t c) { mu[c] += x[i] / n; });
  for_elements([&](int64_t i, int64_t c) { var[c] += (x[i] - mu[c]) * (x[i] - mu[c]) / n; });
  for_elements([&](int64_t i, int64_t c) {
    xh[i] = (x[i] - mu[c]) / std::sqrt(var[c] + epsilon);
    expected_y[i] = std::max(xh[i] * scale[c] + offset[c] + side[i], 0.0);
    expected_dz[i] = y[i] > 0 ? dy[i] : 0;
    sum_dz[c] += expected_dz[i];
    sum_dz_xh[c] += expected_dz[i] * xh[i];
  });
  for_elements([&](int64_t i, int64_t c) {
    const double corrected = expected_dz[i] - (sum_dz[c] + xh[i] * sum_dz_xh[c]) / n;
    expected_dx[i] = scale[c] / std::sqrt(var[c] + epsilon) * corrected;
  });
  expect("mean", extent, mean, mu);
  expect("variance", extent, variance, var);
  expect("y", extent, y, expected_y);
  expect("dz", extent, dz, expected_dz);
  expect("scale_grad", extent, scale_grad, sum_dz_xh);
  expect("dx", extent, dx, expected_dx);
}

// Two samples of the extent, with a side input and a PReLU.
void check_group_norm(const Kernels& kernels, const Extent& extent, DType dtype) {
  const int64_t size = 2 * extent.size(), channels = extent.channels;
  const int64_t group_size = std::gcd(channels, pick<int64_t>({1, 4, 5, channels}));
  const int64_t groups = 2 * channels / group_size;
  const Guarded x(size, dtype), side(size, dtype), dy(size, dtype);
  const Guarded y(size, dtype), dz(size, dtype), dx(size, dtype);
  const Guarded scale(channels, DType::kFloat32), slopes(channels, DType::kFloat32);
  const Guarded mean(groups, DType::kFloat64), variance(groups, DType::kFloat64);
  const Guarded terms(3 * 2 * channels, DType::kFloat64);
  const auto doubles = [](const Guarded& values) { return static_cast<double*>(values.data); };
  const double epsilon = 0.1, n = extent.values_per_channel() * group_size;
  const Activation leaky = Activation::kLeakyRelu;
  GroupNorm norm{{2, extent, group_size}, dtype, epsilon, 0, {scale, 0, 1}, {}, {slopes, 0, 1}};
  kernels.group_norm({norm, {leaky, x.data, side.data, y.data}, doubles(mean), doubles(variance)},
                     context);
  norm.mean = {mean, groups / 2, 1};
  norm.variance = {variance, groups / 2, 1};
  kernels.group_norm_grad({norm,
                           {leaky, dy.data, x.data, nullptr, side.data, dz.data, dx.data},
                           doubles(terms),
                           doubles(terms) + 2 * channels,
                           doubles(terms) + 4 * channels},
                          context);

  Values mu(groups), var(groups), sum_u(groups), sum_u_xh(groups);
  Values xh(size), u(size), expected_y(size), expected_dx(size);
  const auto for_elements = [&](auto body) {
    for (int64_t i = 0; i < size; ++i) {
      const int64_t c = channel_of(extent, i);
      body(i, c, (i / extent.size() * channels + c) / group_size);
    }
  };
  for_elements([&](int64_t i, int64_t, int64_t g) { mu[g] += x[i] / n; });
  for_elements(
      [&](int64_t i, int64_t, int64_t g) { var[g] += (x[i] - mu[g]) * (x[i] - mu[g]) / n; });
  for_elements([&](int64_t i, int64_t c, int64_t g) {
    xh[i] = (x[i] - mu[g]) / std::sqrt(var[g] + epsilon);
    const double z = xh[i] * scale[c] + side[i];
    // At the kink, either side is right.
    const bool passes = std::fabs(z) < 1e-5 ? dz[i] == dy[i] : z > 0;
    expected_y[i] = passes ? z : z * slopes[c];
    u[i] = dy[i] * (passes ? 1 : slopes[c]) * scale[c];
    sum_u[g] += u[i];
    sum_u_xh[g] += u[i] * xh[i];
  });
  for_elements([&](int64_t i, int64_t, int64_t g) {
    expected_dx[i] = (u[i] - (sum_u[g] + xh[i] * sum_u_xh[g]) / n) / std::sqrt(var[g] + epsilon);
  });
  expect("group y", extent, y, expected_y);
  expect("group dx", extent, dx, expected_dx);
}

// Layer norm. The other divisors walk memory in the same way.
void check_pixel_norm(const Kernels& kernels, const Extent& extent, DType dtype) {
  const int64_t size = extent.size(), channels = extent.channels;
  const Guarded x(size, dtype), dy(size, dtype), y(size, dtype), dx(size, dtype);
  const Guarded scale(channels, dtype), dscale(channels, dtype), doffset(channels, dtype);
  const PixelNorm norm{extent, dtype, false, PixelDivisor::kDeviation, 0.1, Activation::kNone, 0,
                       scale,  {},    x.data};
  kernels.pixel_norm({norm, y.data}, context);
  kernels.pixel_norm_grad({norm, dy.data, dx.data, dscale, doffset}, context);
  Values expected_y(size), expected_dx(size);
  for (int64_t pixel = 0; pixel < extent.values_per_channel(); ++pixel) {
    const auto at = [&](int64_t c) {
      return (pixel / extent.inner * channels + c) * extent.inner + pixel % extent.inner;
    };
    const auto mean_of = [&](auto term) {
      double sum = 0;
      for (int64_t c = 0; c < channels; ++c) sum += term(c);
      return sum / channels;
    };
    const double mean = mean_of([&](int64_t c) { return x[at(c)]; });
    const double variance = mean_of([&](int64_t c) { return std::pow(x[at(c)] - mean, 2); });
    const auto n = [&](int64_t c) { return (x[at(c)] - mean) / std::sqrt(variance + 0.1); };
    const auto g = [&](int64_t c) { return dy[at(c)] * scale[c]; };
    const double mean_g = mean_of(g), tilt = mean_of([&](int64_t c) { return g(c) * n(c); });
    for (int64_t c = 0; c < channels; ++c) {
      expected_y[at(c)] = n(c) * scale[c];
      expected_dx[at(c)] = (g(c) - mean_g - n(c) * tilt) / std::sqrt(variance + 0.1);
    }
  }
  expect("layer norm y", extent, y, expected_y);
  expect("layer norm dx", extent, dx, expected_dx);
}

void check_relu(const Kernels& kernels, const Extent& extent, DType dtype) {
  const int64_t size = extent.size();
  const Guarded x(size, dtype), dy(size, dtype), y(size, dtype), dx(size, dtype);
  kernels.relu({size, dtype, x.data, y.data}, context);
  kernels.relu_grad({size, dtype, dy.data, x.data, dx.data}, context);
  Values expected_y(size), expected_dx(size);
  for (int64_t i = 0; i < size; ++i) {
    expected_y[i] = std::max(x[i], 0.0);
    expected_dx[i] = dy[i] * (x[i] > 0);
  }
  expect("relu", extent, y, expected_y);
  expect("relu_grad", extent, dx, expected_dx);
}

}  // namespace

int main(int count, char** arguments) {
  void* library = count == 2 ? dlopen(arguments[1], RTLD_NOW) : nullptr;
  if (library == nullptr) {
    std::printf("usage: guarded_kernels LIBRARY (%s)\n", count == 2 ? dlerror() : "none given");
    return 2;
  }
  const Kernels& kernels =
      *reinterpret_cast<const Kernels* (*)()>(dlsym(library, "torch_lrn_bn_kernels"))();
  constexpr int kCases = 300;
  std::vector<std::tuple<Extent, DType, MemoryAccess>> cases;
  for (int done = 0; done < kCases;) {
    const Extent extent{pick<int64_t>({1, 2, 5, 33, 301}),
                        pick<int64_t>({1, 3, 8, 17, 32, 65, 130, 1100}),
                        pick<int64_t>({1, 1, 1, 2, 9, 16, 31, 49, 401, 2500})};
    if (extent.size() > 100000) continue;
    const auto dtype = static_cast<DType>(done++ % 4);
    context.access = {pick({false, true}), pick({false, true})};
    check_lrn(kernels, extent, dtype);
    check_batch_norm(kernels, extent, dtype);
    cases.push_back({extent, dtype, context.access});
    check_relu(kernels, extent, dtype);
  }
  for (const auto& [extent, dtype, access] : cases) {
    context.access = access;
    check_group_norm(kernels, extent, dtype);
    check_pixel_norm(kernels, extent, dtype);
  }
  std::printf("%d cases passed\n", kCases);
}
