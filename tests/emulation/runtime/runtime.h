// What the parts of the emulation know of each other.
#pragma once

#include <cuda_runtime.h>

#include <string>
#include <vector>

namespace emulation {

// block.cpp

// Runs the block at blockIdx, with its threads taking turns in `order`. Returns what went wrong,
// or nothing.
std::string run_block(const std::function<void()>& kernel, const std::vector<int>& order);
// The running thread's index in its block; negative outside a kernel.
int current_thread();
// Whether the running thread, or the host if none runs, keeps its own variables there.
bool is_local(const void* address);
// Abandons the running block.
[[noreturn]] void fail(const char* format, ...) __attribute__((format(printf, 1, 2)));

// memory.cpp

void reset_shared_memory(size_t bytes);
void note_barrier();
void note_launch();

}  // namespace emulation
