// One block: its threads run one at a time, each until it must wait for others.
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "fiber.h"
#include "runtime.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulation {
namespace {

constexpr int kMostThreads = 1024;
// Not a power of two, or the tops of all stacks would share a few cache sets.
constexpr size_t kStackBytes = 64 * 1024 + 448;

enum class State { kNew, kRunnable, kAtBarrier, kInExchange, kDone };

struct Thread {
  Fiber fiber;
  char* stack;
  dim3 index;
  State state;
  Site site;  // where it waits
  unsigned mask;
  int source;
  uint64_t given;
  uint64_t received;
};

Thread threads[kMostThreads];
unsigned exchanging[kMostThreads / 32];  // the lanes of each warp that wait in an exchange
alignas(64) char stacks[kMostThreads][kStackBytes];
std::vector<char*> free_stacks;  // the warmest last
std::vector<int> runnable;       // the next last
Fiber scheduler;
const std::function<void()>* running_kernel;
int running = -1;
bool votes_so_far, last_votes;  // at the barrier that threads are reaching, and at the one before
char failure[512];

bool same(const Site& a, const Site& b) {
  return a.line == b.line && (a.file == b.file || strcmp(a.file, b.file) == 0);
}

void suspend(State state) {
  threads[running].state = state;
  threads[running].fiber.switch_to(scheduler);
}

void thread_main() {
  (*running_kernel)();
  suspend(State::kDone);
}

void resume(int id) {
  Thread& thread = threads[id];
  if (thread.state == State::kNew) {
    thread.stack = free_stacks.back();
    free_stacks.pop_back();
    thread.fiber.prepare(thread.stack, kStackBytes, thread_main);
  }
  threadIdx = thread.index;
  running = id;
  scheduler.switch_to(thread.fiber);
  running = -1;
  if (thread.state == State::kDone) free_stacks.push_back(thread.stack);
}

// With nothing left to run, all threads must have finished or be at one barrier.
std::string find_divergence(int count) {
  const Thread* waiting = nullptr;
  for (int id = 0; id < count; ++id) {
    if (threads[id].state == State::kDone) continue;
    if (waiting == nullptr || threads[id].state == State::kInExchange) waiting = &threads[id];
  }
  if (waiting == nullptr) return {};
  const bool in_exchange = waiting->state == State::kInExchange;
  for (int id = 0; id < count; ++id) {
    if (in_exchange || threads[id].state == State::kDone ||
        !same(threads[id].site, waiting->site)) {
      return std::string("not all threads reach the ") +
             (in_exchange ? "shuffle or vote" : "barrier") + " at " + waiting->site.file + ":" +
             std::to_string(waiting->site.line);
    }
  }
  return {};
}

// Called by the last lane to arrive.
void complete_exchange(int first, const Thread& last) {
  Thread* const warp = threads + first;
  unsigned ballot = 0;
  for (int lane = 0; lane < 32; ++lane) {
    if ((last.mask >> lane & 1) != 0 && warp[lane].given != 0) ballot |= 1u << lane;
  }
  for (int lane = 0; lane < 32; ++lane) {
    Thread& thread = warp[lane];
    if ((last.mask >> lane & 1) == 0) continue;
    if (thread.mask != last.mask || !same(thread.site, last.site)) {
      fail("not all threads reach the shuffle or vote at %s:%d", last.site.file, last.site.line);
    }
    thread.received = thread.source == kBallot ? ballot : warp[thread.source].given;
    if (&thread == &last) continue;
    thread.state = State::kRunnable;
    runnable.push_back(first + lane);
  }
}

}  // namespace

int current_thread() { return running; }

bool is_local(const void* address) {
  const uintptr_t at = reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(stacks);
  return running < 0 || at < sizeof(stacks);
}

int lane() { return running % 32; }

void fail(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(failure, sizeof(failure), format, arguments);
  va_end(arguments);
  if (running >= 0) suspend(State::kDone);
  fprintf(stderr, "%s\n", failure);
  abort();
}

bool barrier(Site site, bool vote) {
  threads[running].site = site;
  votes_so_far |= vote;
  suspend(State::kAtBarrier);
  return last_votes;
}

uint64_t exchange(unsigned mask, uint64_t value, int source, Site site) {
  if ((mask >> lane() & 1) == 0 || (source != kBallot && (mask >> source & 1) == 0)) {
    fail("a lane outside the mask takes part at %s:%d", site.file, site.line);
  }
  Thread& thread = threads[running];
  thread.site = site;
  thread.mask = mask;
  thread.source = source;
  thread.given = value;
  unsigned& arrived = exchanging[running / 32];
  arrived |= 1u << lane();
  if ((arrived & mask) == mask) {
    arrived &= ~mask;
    complete_exchange(running - lane(), thread);
  } else {
    suspend(State::kInExchange);
  }
  return thread.received;
}

std::string run_block(const std::function<void()>& kernel, const std::vector<int>& order) {
  const int count = static_cast<int>(order.size());
  running_kernel = &kernel;
  failure[0] = 0;
  votes_so_far = false;
  memset(exchanging, 0, sizeof(exchanging));
  free_stacks.clear();
  for (int id = 0; id < count; ++id) {
    threads[id].state = State::kNew;
    threads[id].index = {id % blockDim.x, id / blockDim.x % blockDim.y,
                         id / (blockDim.x * blockDim.y)};
    free_stacks.push_back(stacks[id]);
  }
  while (threads[0].state != State::kDone) {
    runnable.assign(order.rbegin(), order.rend());
    while (!runnable.empty()) {
      const int id = runnable.back();
      runnable.pop_back();
      resume(id);
      if (failure[0] != 0) return failure + (", in thread " + std::to_string(id));
    }
    if (std::string divergence = find_divergence(count); !divergence.empty()) return divergence;
    note_barrier();
    last_votes = std::exchange(votes_so_far, false);
  }
  return {};
}

}  // namespace emulation
