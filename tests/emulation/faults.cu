// Small kernels, most of them wrong in one way that a GPU would punish.
#include <map>

#include "cuda/launch.cuh"

namespace {

using lrn_bn::cuda::kWholeWarp;
using lrn_bn::cuda::shared_memory;

__attribute__((no_sanitize("thread"), noinline)) void write_unseen(int* to, int value) {
  *to = value;
}

// Each is launched with room for 64 ints in `out`.
const std::map<std::string, void (*)(int*)> kKernels = {
    {"shuffles",
     [](int* out) {
       const int me = threadIdx.x;
       out[me] = __shfl_up_sync(kWholeWarp, me, 1) * 10000 +
                 __shfl_down_sync(kWholeWarp, me, 2) * 100 + __shfl_xor_sync(kWholeWarp, me, 4);
     }},
    {"votes",
     [](int* out) {
       const int me = threadIdx.x;
       out[me] = __ballot_sync(kWholeWarp, me < 3) * 100 + __any_sync(kWholeWarp, me == 40) * 10 +
                 __all_sync(kWholeWarp, me != 40);
     }},
    {"last_thread_wins", [](int* out) { write_unseen(out, threadIdx.x); }},
    {"last_block_wins", [](int* out) { write_unseen(out, blockIdx.x); }},
    {"threads_write_one_word", [](int* out) { out[blockIdx.x] = threadIdx.x; }},
    {"read_another_blocks_output",
     [](int* out) {
       if (threadIdx.x == 0) out[blockIdx.x] = out[0] + 1;
     }},
    {"barrier_after_return",
     [](int*) {
       if (threadIdx.x != 7) __syncthreads();
     }},
    {"two_barriers",
     [](int*) {
       if (threadIdx.x < 32) {
         __syncthreads();
       } else {
         __syncthreads();
       }
     }},
    {"partial_shuffle",
     [](int* out) {
       if (threadIdx.x != 7) out[threadIdx.x] = __shfl_down_sync(kWholeWarp, 1, 1);
     }},
    {"partial_vote",
     [](int* out) {
       if (threadIdx.x != 7) out[threadIdx.x] = __any_sync(kWholeWarp, true);
       __syncthreads();
     }},
    {"shuffle_from_outside_the_mask",
     [](int* out) {
       if (threadIdx.x < 16) out[threadIdx.x] = __shfl_down_sync(0xffff, 1, 1);
     }},
    {"read_what_another_block_wrote",
     [](int* out) {
       if (blockIdx.x == 0) shared_memory<int>()[threadIdx.x] = 1;
       __syncthreads();
       write_unseen(out, shared_memory<int>()[threadIdx.x]);
     }},
    {"overwrite_while_others_read",
     [](int*) {
       int* shared = shared_memory<int>();
       shared[threadIdx.x] = 1;
       __syncthreads();
       shared[threadIdx.x] = shared[threadIdx.x ^ 32];
     }},
    {"overrun_shared_memory", [](int*) { shared_memory<int>()[threadIdx.x + 1] = 1; }},
};

}  // namespace

// Returns the emulation's complaint, which is empty if it has none.
LRN_BN_EXPORT const char* launch_by_name(const char* name, unsigned columns, unsigned rows,
                                         unsigned threads, unsigned shared_bytes, int* out) {
  const cudaLaunchConfig_t config = {{columns, rows}, {threads}, shared_bytes, nullptr};
  return cudaGetErrorString(cudaLaunchKernelEx(&config, kKernels.at(name), out));
}
