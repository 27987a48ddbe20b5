#include "core/checksum.h"

#include "cpu/runtime.h"
#include "cpu/simd/vec.h"

namespace lrn_bn::cpu {
namespace {

// Left to the compiler to vectorise.
LRN_BN_HOT_LOOP uint64_t checksum_of(const char* data, Range words) {
  uint64_t sum = 0;
  for (int64_t i = words.begin; i < words.end; ++i) {
    uint64_t word;
    memcpy(&word, data + 8 * i, 8);
    sum += checksum_term(word, i);
  }
  return sum;
}

}  // namespace
}  // namespace lrn_bn::cpu

void lrn_bn::entries::checksum(const ChecksumArgs& args, Context& context) {
  const int64_t words = args.bytes / 8;
  cpu::parallel_for(context, args.parts, words / args.parts, [&](int64_t begin, int64_t end) {
    for (int64_t part = begin; part < end; ++part) {
      args.sums[part] = cpu::checksum_of(static_cast<const char*>(args.data),
                                         cpu::piece(words, args.parts, {part, part + 1}));
    }
  });
  args.sums[0] += checksum_of_rest(args.data, args.bytes);
}
