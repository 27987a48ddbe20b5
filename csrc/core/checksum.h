// A checksum of memory: the sum of one term for each word of 8 bytes, so in any order.
#pragma once

#include "core/types.h"

namespace lrn_bn {

// Each step can be undone, so a change to one word always changes the sum. The index makes words
// that have changed places count too.
LRN_BN_HOST_DEVICE uint64_t checksum_term(uint64_t word, uint64_t index) {
  word += index * 0x9e3779b97f4a7c15;
  word = (word ^ word >> 32) * 0xd6e8feb86659fd93;
  return word ^ word >> 29;
}

// Of the bytes that fill no word.
LRN_BN_HOST_DEVICE uint64_t checksum_of_rest(const void* data, int64_t bytes) {
  uint64_t word = 0;
  for (int64_t i = bytes / 8 * 8; i < bytes; ++i) {
    word = word << 8 | static_cast<const unsigned char*>(data)[i];
  }
  return checksum_term(word, bytes / 8);
}

}  // namespace lrn_bn
