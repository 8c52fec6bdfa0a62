// Keeps the programs that were decoded last. Decoding is work that no thread shares, and each step would
// repeat it.
#pragma once

#include <memory>

#include "program.h"

namespace jgather::programs {

// For the best instruction set of this machine.
struct Decoded {
  std::vector<int64_t> words;
  std::string flaw;  // Unless this is empty, the rest means nothing.
  Program program;
  int64_t scratch_bytes = 0;
};

// Any thread may call this.
std::shared_ptr<const Decoded> find_or_decode(const int64_t* words, int64_t count);

}  // namespace jgather::programs
