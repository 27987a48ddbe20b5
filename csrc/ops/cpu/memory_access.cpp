// The trial runs inside an output that has yet to be written, so it takes no memory of its own.
// There is no lock and nothing is ever pending: other threads, and a forked child, go on with the
// choice as it stands.
#include "ops/cpu/memory_access.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cmath>
#include <optional>

#ifdef __x86_64__
#include <emmintrin.h>
#endif

#include "ops/backend.h"

namespace lrn_bn::backend {
namespace {

using Clock = std::chrono::steady_clock;

constexpr size_t kMiB = 1 << 20;
constexpr size_t kLargeOutput = 12 * kMiB;
constexpr auto kMostTime = std::chrono::milliseconds(16);  // for each width
constexpr int kMostRounds = 6;
constexpr int kFewestRounds = 2;
constexpr double kLeastGain = 1.04;  // over the default
constexpr double kMostNoise = 1.15;  // between a way's two best times

// A way is three bits. torch_lrn_bn/_memory_access.py has them too.
constexpr int kFourStreams = 1, kPrefetches = 2, kBypassesCaches = 4;
constexpr int kDefaultWay = kFourStreams | kPrefetches | kBypassesCaches;
constexpr int kNone = -1;
// The bits have little to do with each other, so each is tried alone against the default.
constexpr std::array kFlips{0, kFourStreams, kPrefetches, kBypassesCaches};

struct Choice {
  std::atomic<int> way{kNone};
  std::atomic<uint64_t> large_outputs{0};
};

// 16-bit data takes more instructions a byte, and may want another way than wider data.
Choice narrow_choice, wide_choice;
std::atomic<int> forced_way{kNone};

Choice& choice_for(size_t element_bytes) {
  return element_bytes == 2 ? narrow_choice : wide_choice;
}

int current_way(size_t element_bytes) {
  const int forced = forced_way.load(), measured = choice_for(element_bytes).way.load();
  return forced != kNone ? forced : measured != kNone ? measured : kDefaultWay;
}

MemoryAccess access_of(int way) {
  return {way & kFourStreams ? 4 : 2, (way & kPrefetches) != 0, (way & kBypassesCaches) != 0};
}

// A training step of batch norm + ReLU in channels last, on parts of a buffer.
class Trial final : public Context {
 public:
  Trial(void* buffer, size_t element_bytes, Context& caller)
      : caller_(caller),
        dtype_(element_bytes == 2 ? DType::kBFloat16 : DType::kFloat32),
        data_(reinterpret_cast<char*>(round_up(reinterpret_cast<uintptr_t>(buffer), kLine))),
        part_bytes_(std::min(caller.threads(), 2) * kBytesInHalfPart),
        extent_{static_cast<int64_t>(part_bytes_ / kChannels / (element_bytes == 2 ? 2 : 4)),
                kChannels, 1} {}

  double seconds(int way) {
    write_to_main_memory();
    float vectors[4][kChannels];
    BatchNormArgs forward{};
    BatchNormGradArgs backward{};
    forward.extent = backward.extent = extent_;
    forward.dtype = backward.dtype = dtype_;
    forward.activation = backward.activation = Activation::kRelu;
    forward.epsilon = backward.epsilon = forward.average_factor = 1;
    forward.statistics = Statistics::kOfBatch;
    backward.phases = GradPhases::kTraining;
    forward.reserve_mean = backward.mean = {vectors[0]};
    forward.reserve_variance = backward.variance = {vectors[1]};
    backward.scale_grad = {vectors[2]};
    backward.offset_grad = {vectors[3]};
    forward.x = part(0);
    forward.y = part(1);
    backward.x = part(2);
    backward.dy = part(3);
    backward.dx = part(4);
    way_ = way;
    const auto start = Clock::now();
    kernels().batch_norm(forward, *this);
    kernels().batch_norm_grad(backward, *this);
    return std::chrono::duration<double>(Clock::now() - start).count();
  }

  void* scratch(size_t bytes) override { return caller_.scratch(bytes); }
  void* stream() const override { return nullptr; }
  int threads() const override { return caller_.threads(); }
  MemoryAccess memory_access() const override { return access_of(way_); }
  void parallel_for(int64_t count, int64_t grain, Task task, void* closure) const override {
    caller_.parallel_for(count, grain, task, closure);
  }

 private:
  static constexpr int64_t kLine = 64, kChannels = 64, kParts = 5;

  // No power of two, or the streams would compete for cache sets as those of real shapes do not.
  static constexpr size_t kBytesInHalfPart = 49 * 23 << 10;
  static_assert(2 * kBytesInHalfPart * kParts + kLine <= kLargeOutput);

  char* part(int index) const { return data_ + index * part_bytes_; }

  // Zeroes the parts and leaves them out of the caches, as a large tensor is.
  void write_to_main_memory() const {
    const Task zero = [](int64_t begin, int64_t end, void* data) {
      char* const bytes = static_cast<char*>(data);
#ifdef __x86_64__
      for (int64_t i = begin * kLine; i < end * kLine; i += sizeof(__m128i)) {
        _mm_stream_si128(reinterpret_cast<__m128i*>(bytes + i), __m128i{});
      }
      _mm_sfence();
#else
      std::fill(bytes + begin * kLine, bytes + end * kLine, 0);
#endif
    };
    parallel_for(kParts * part_bytes_ / kLine, /*grain=*/4096, zero, data_);
  }

  Context& caller_;
  const DType dtype_;
  char* const data_;
  const size_t part_bytes_;
  const Extent extent_;
  int way_ = kDefaultWay;
};

using Times = std::array<double, kMostRounds>;  // of one way, sorted

// Noise only ever adds time, so a way counts by its second best, which the best must bear out.
std::optional<int> fastest(const std::array<Times, kFlips.size()>& times) {
  int way = kDefaultWay;
  for (size_t i = 0; i < kFlips.size(); ++i) {
    if (!(times[i][1] <= times[i][0] * kMostNoise)) return std::nullopt;
    if (times[i][1] * kLeastGain < times[0][1] && times[i][1] < times[0][0]) way ^= kFlips[i];
  }
  return way;
}

std::optional<int> measure(void* buffer, size_t element_bytes, Context& context) {
  Trial trial(buffer, element_bytes, context);
  trial.seconds(kDefaultWay);  // faults the pages in, which the call would have had to do
  std::array<Times, kFlips.size()> times;
  for (Times& each : times) each.fill(INFINITY);
  const auto deadline = Clock::now() + kMostTime;
  size_t runs = 0;
  for (; runs < kMostRounds * kFlips.size() && Clock::now() < deadline; ++runs) {
    const size_t flip = runs % kFlips.size();
    times[flip][runs / kFlips.size()] = trial.seconds(kDefaultWay ^ kFlips[flip]);
  }
  if (runs < kFewestRounds * kFlips.size()) return std::nullopt;
  for (Times& each : times) std::sort(each.begin(), each.end());
  return fastest(times);
}

}  // namespace

MemoryAccess memory_access(size_t elements, size_t element_bytes, int threads) {
  MemoryAccess access = access_of(current_way(element_bytes));
  // A smaller output would stay in the cores' own caches, where the next op wants it.
  access.bypasses_caches &= elements * element_bytes >= std::max(4, 2 * threads) * kMiB;
  return access;
}

void choose_memory_access(void* output, size_t elements, size_t element_bytes, Context& context) {
  Choice& choice = choice_for(element_bytes);
  if (elements * element_bytes < kLargeOutput) return;
  if (choice.way.load() != kNone || forced_way.load() != kNone) return;
  // After a noisy trial it waits longer and longer: outputs 0, 32, 1024, 32768 and so on.
  uint64_t count = choice.large_outputs.fetch_add(1);
  if (count == 1) return;
  while (count >= 32 && count % 32 == 0) count /= 32;
  if (count > 1) return;
  if (const std::optional<int> way = measure(output, element_bytes, context)) choice.way = *way;
}

}  // namespace lrn_bn::backend

LRN_BN_EXPORT int torch_lrn_bn_memory_access(int element_bytes) {
  return lrn_bn::backend::current_way(element_bytes);
}

LRN_BN_EXPORT int torch_lrn_bn_measured_memory_access(int element_bytes) {
  return lrn_bn::backend::choice_for(element_bytes).way;
}

LRN_BN_EXPORT int torch_lrn_bn_force_memory_access(int way) {
  return lrn_bn::backend::forced_way.exchange(way);
}
