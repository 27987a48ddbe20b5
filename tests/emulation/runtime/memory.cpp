// A block's shared memory, and checks of every access to it and to global memory.
//
// The kernels are compiled with -fsanitize=thread but not linked with its library: the compiler's
// call before each load and store lands here instead. -fsanitize=alignment is borrowed likewise.
#include <sanitizer/asan_interface.h>

#include <algorithm>
#include <array>
#include <unordered_map>

#include "cuda/launch.cuh"
#include "runtime.h"

namespace lrn_bn::cuda {
// Twice the limit, so that an overrun still lands where it is recognised.
alignas(32) unsigned char shared_bytes[2 * kSharedBytesLimit];
}  // namespace lrn_bn::cuda

namespace emulation {
namespace {

using lrn_bn::cuda::shared_bytes;

constexpr size_t kWord = 4;
constexpr int kSeveralThreads = -1;

// A phase lasts from one barrier to the next. Phases are never reused, even by other launches.
struct Access {
  uint64_t phase;
  int thread;
};

struct WordHistory {
  Access write;
  Access read;
};

WordHistory history[sizeof(shared_bytes) / kWord];
size_t requested_bytes;
uint64_t phase;
uint64_t first_phase_of_block;

void check_shared(size_t offset, size_t bytes, bool writes) {
  if (offset + bytes > requested_bytes) {
    fail("shared memory is overrun at byte %zu of %zu", offset, requested_bytes);
  }
  const int thread = current_thread();
  const auto races = [&](const Access& a) { return a.phase == phase && a.thread != thread; };
  for (size_t word = offset / kWord; word * kWord < offset + bytes; ++word) {
    WordHistory& last = history[word];
    if (!writes && last.write.phase < first_phase_of_block) {
      fail("shared memory is read before it is written, at byte %zu", offset);
    }
    if (races(last.write) || (writes && races(last.read))) {
      fail("shared memory is used by two threads with no barrier between, at byte %zu", offset);
    }
    if (writes) {
      last.write = {phase, thread};
    } else {
      last.read = {phase, races(last.read) ? kSeveralThreads : thread};
    }
  }
}

// Global memory is followed in 16-bit units, as neighbouring planes may share a word.
constexpr size_t kUnit = 2, kUnitsInChunk = 128;
constexpr size_t kMostChunks = 4096;  // the first MiB that a launch touches

std::unordered_map<uintptr_t, std::array<WordHistory, kUnitsInChunk>> chunks;

void check_global(uintptr_t address, size_t bytes, bool writes) {
  const int thread = current_thread();
  const auto races = [&](const Access& a) {
    return a.phase == phase ? a.thread != thread : a.phase != 0 && a.phase < first_phase_of_block;
  };
  WordHistory* units = nullptr;
  for (uintptr_t unit = address / kUnit; unit * kUnit < address + bytes; ++unit) {
    if (units == nullptr || unit % kUnitsInChunk == 0) {
      if (chunks.size() == kMostChunks && chunks.count(unit / kUnitsInChunk) == 0) return;
      units = chunks[unit / kUnitsInChunk].data();
    }
    WordHistory& last = units[unit % kUnitsInChunk];
    if (races(last.write) || (writes && races(last.read))) {
      fail("global memory is written by one thread and used by another, in no fixed order");
    }
    if (writes) {
      last.write = {phase, thread};
    } else if (!races(last.read)) {
      last.read = {phase, thread};
    } else {
      last.read.thread = kSeveralThreads;
    }
  }
}

[[maybe_unused]] inline void check(const void* address, size_t bytes, bool writes) {
  const size_t offset =
      reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(shared_bytes);
  if (offset < sizeof(shared_bytes)) return check_shared(offset, bytes, writes);
  if (!is_local(address)) check_global(reinterpret_cast<uintptr_t>(address), bytes, writes);
}

}  // namespace

void note_barrier() { ++phase; }

void note_launch() { chunks.clear(); }

void reset_shared_memory(size_t bytes) {
  requested_bytes = bytes;
  first_phase_of_block = ++phase;
  ASAN_UNPOISON_MEMORY_REGION(shared_bytes, bytes);
  ASAN_POISON_MEMORY_REGION(shared_bytes + bytes, sizeof(shared_bytes) - bytes);
  std::fill_n(shared_bytes, bytes, 0xff);  // NaN
}

}  // namespace emulation

#ifndef __SANITIZE_ADDRESS__

#define EMULATION_ACCESS_HOOKS(bytes)                                       \
  void __tsan_read##bytes(void* at) { emulation::check(at, bytes, false); } \
  void __tsan_write##bytes(void* at) { emulation::check(at, bytes, true); }

extern "C" {

EMULATION_ACCESS_HOOKS(1)
EMULATION_ACCESS_HOOKS(2)
EMULATION_ACCESS_HOOKS(4)
EMULATION_ACCESS_HOOKS(8)
EMULATION_ACCESS_HOOKS(16)
void __tsan_read_range(void* at, size_t bytes) { emulation::check(at, bytes, false); }
void __tsan_write_range(void* at, size_t bytes) { emulation::check(at, bytes, true); }
void __tsan_init() {}

// The report that the compiler passes starts with a file name and a line.
void __ubsan_handle_type_mismatch_v1(const emulation::Site* site, void* at) {
  emulation::fail("misaligned access to %p at %s:%d", at, site->file, site->line);
}

}  // extern "C"

#endif
