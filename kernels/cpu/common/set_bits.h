// Where the set bits of a byte are, for loops that choose lanes without a branch.
#pragma once

#include <cstdint>

namespace jgather {
namespace {

// For each byte, how many bits are set, and their places as bytes.
constexpr struct SetBits {
  constexpr SetBits() {
    for (int bits = 0; bits < 256; ++bits) {
      for (uint64_t place = 0; place < 8; ++place) {
        if (bits >> place & 1) places[bits] |= place << 8 * counts[bits]++;
      }
    }
  }

  uint64_t places[256] = {};
  uint8_t counts[256] = {};
} kSetBits;

}  // namespace
}  // namespace jgather
