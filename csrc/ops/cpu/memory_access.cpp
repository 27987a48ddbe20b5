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
constexpr auto kMostTime = std::chrono::milliseconds(36);
constexpr int kMostRounds = 5;
constexpr int kFewestRounds = 2;
constexpr double kLeastGain = 1.04;  // over the default
constexpr double kMostNoise = 1.15;  // between a way's two best times

// A way is three bits. torch_lrn_bn/_memory_access.py has them too.
constexpr int kFourStreams = 1, kPrefetches = 2, kBypassesCaches = 4, kWays = 8;
constexpr int kDefaultWay = kWays - 1;  // the best on Zen 5 and on Emerald Rapids
constexpr int kNone = -1;

std::atomic<int> measured_way{kNone}, forced_way{kNone};
std::atomic<uint64_t> large_outputs{0};

int current_way() {
  const int forced = forced_way.load(), measured = measured_way.load();
  return forced != kNone ? forced : measured != kNone ? measured : kDefaultWay;
}

MemoryAccess access_of(int way) {
  return {way & kFourStreams ? 4 : 2, (way & kPrefetches) != 0, (way & kBypassesCaches) != 0};
}

// A batch norm + ReLU in channels last, from one part of a buffer to another.
class Trial final : public Context {
 public:
  Trial(void* buffer, Context& caller) : caller_(caller) {
    const uintptr_t aligned = round_up(reinterpret_cast<uintptr_t>(buffer), kLine);
    data_ = reinterpret_cast<char*>(aligned);
    // Enough for each thread to get into its stride.
    part_bytes_ = std::min<size_t>(caller.threads() * kMiB, kLargeOutput / 2 - kLine * kRowBytes);
  }

  double seconds(int way) {
    write_to_main_memory();
    BatchNormArgs args{};
    args.extent = {static_cast<int64_t>(part_bytes_ / kRowBytes), kChannels, 1};
    args.dtype = DType::kFloat32;
    args.activation = Activation::kRelu;
    args.statistics = Statistics::kOfBatch;
    args.epsilon = args.average_factor = 1;
    args.x = data_;
    args.y = data_ + part_bytes_;
    way_ = way;
    const auto start = Clock::now();
    kernels().batch_norm(args, *this);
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
  static constexpr int64_t kLine = 64, kChannels = 64, kRowBytes = kChannels * sizeof(float);

  // Zeroes both parts and leaves them out of the caches, as a large tensor is.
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
    parallel_for(2 * part_bytes_ / kLine, /*grain=*/4096, zero, data_);
  }

  Context& caller_;
  char* data_;
  size_t part_bytes_;
  int way_ = kDefaultWay;
};

using Times = std::array<double, kMostRounds>;  // of one way, sorted

// Noise only ever adds time, so a way counts by its second best, which the best must bear out.
std::optional<int> fastest(const std::array<Times, kWays>& times) {
  int best = kDefaultWay;
  for (int way = 0; way < kWays; ++way) {
    if (times[way][1] < times[best][1]) best = way;
  }
  const Times &winner = times[best], &standard = times[kDefaultWay];
  if (std::max(winner[1] / winner[0], standard[1] / standard[0]) > kMostNoise) return std::nullopt;
  return winner[1] * kLeastGain < standard[0] ? best : kDefaultWay;
}

std::optional<int> measure(void* buffer, Context& context) {
  Trial trial(buffer, context);
  trial.seconds(kDefaultWay);  // faults the pages in, which the call would have had to do
  std::array<Times, kWays> times;
  for (Times& each : times) each.fill(INFINITY);
  const auto deadline = Clock::now() + kMostTime;
  int runs = 0;
  for (; runs < kMostRounds * kWays && Clock::now() < deadline; ++runs) {
    times[runs % kWays][runs / kWays] = trial.seconds(runs % kWays);
  }
  if (runs < kFewestRounds * kWays) return std::nullopt;
  for (Times& each : times) std::sort(each.begin(), each.end());
  return fastest(times);
}

}  // namespace

MemoryAccess memory_access(size_t bytes, int threads) {
  MemoryAccess access = access_of(current_way());
  // A smaller output would stay in the cores' own caches, where the next op wants it.
  access.bypasses_caches &= bytes >= std::max(4, 2 * threads) * kMiB;
  return access;
}

void choose_memory_access(void* output, size_t bytes, Context& context) {
  if (bytes < kLargeOutput || measured_way.load() != kNone || forced_way.load() != kNone) return;
  // After a noisy trial it waits longer and longer: outputs 0, 32, 1024, 32768 and so on.
  uint64_t count = large_outputs.fetch_add(1);
  if (count == 1) return;
  while (count >= 32 && count % 32 == 0) count /= 32;
  if (count > 1) return;
  if (const std::optional<int> way = measure(output, context)) measured_way.store(*way);
}

}  // namespace lrn_bn::backend

LRN_BN_EXPORT int torch_lrn_bn_memory_access() { return lrn_bn::backend::current_way(); }

LRN_BN_EXPORT int torch_lrn_bn_measured_memory_access() { return lrn_bn::backend::measured_way; }

LRN_BN_EXPORT int torch_lrn_bn_force_memory_access(int way) {
  return lrn_bn::backend::forced_way.exchange(way);
}
