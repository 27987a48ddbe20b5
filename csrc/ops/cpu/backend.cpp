// The CPU side of the ops. Python loads the kernel library for this processor and hands it over.
#include "ops/backend.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <stdexcept>
#include <string_view>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace lrn_bn::backend {
namespace {

std::atomic<const Kernels*> active_kernels{nullptr};

constexpr size_t kMiB = 1 << 20;

std::string_view variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

}  // namespace

const Kernels& kernels() {
  const Kernels* table = active_kernels.load();
  if (table == nullptr) throw std::runtime_error("no CPU kernels are loaded: import torch_lrn_bn");
  return *table;
}

void* current_stream(int32_t) { return nullptr; }

MemoryAccess memory_access(size_t bytes, int threads) {
  static const bool prefetches = variable("TORCH_LRN_BN_PREFETCH") != "0";
  static const bool may_bypass = variable("TORCH_LRN_BN_PREFETCH") != "1";
  // A smaller output would stay in the caches, where the next op wants it.
  return {prefetches, may_bypass && bytes >= std::max(8, 2 * threads) * kMiB};
}

// A large output comes fresh from the OS, and faulting it in 4 KiB at a time costs more than the
// kernel that fills it.
void prepare_output([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 * kMiB;
  static const bool enabled = variable("TORCH_LRN_BN_HUGE_PAGES") != "0";
  if (!enabled || bytes < 2 * kHugePage) return;
  const uintptr_t address = reinterpret_cast<uintptr_t>(data);
  const uintptr_t begin = (address + kHugePage - 1) / kHugePage * kHugePage;
  const uintptr_t end = (address + bytes) / kHugePage * kHugePage;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);  // only advice: may fail
#endif
}

}  // namespace lrn_bn::backend

LRN_BN_EXPORT void torch_lrn_bn_use_cpu_kernels(const lrn_bn::Kernels* table) {
  lrn_bn::backend::active_kernels.store(table);
}

LRN_BN_EXPORT int torch_lrn_bn_cpu_runs(const char* instruction_set) {
  const std::string_view name = instruction_set;
#ifdef __x86_64__
  // Every processor with AVX2 and FMA has F16C, which older compilers cannot ask about.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (name == "avx2") return avx2;
  if (name == "avx512") {
    return avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  }
#endif
  return name == "portable";
}
