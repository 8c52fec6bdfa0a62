#include "decoded.h"

#include <algorithm>
#include <deque>
#include <mutex>

namespace jgather::programs {
namespace {

constexpr size_t kMostPrograms = 64;
constexpr size_t kMostWords = 1 << 19;  // Of all of them. With their steps, that is about 10 MB.

class Recent {
 public:
  std::shared_ptr<const Decoded> find(const int64_t* words, int64_t count) {
    const std::lock_guard lock(mutex_);
    for (const auto& kept : programs_) {
      if (std::equal(words, words + count, kept->words.begin(), kept->words.end())) return kept;
    }
    return nullptr;
  }

  void keep(std::shared_ptr<const Decoded> decoded) {
    const std::lock_guard lock(mutex_);
    words_ += decoded->words.size();
    programs_.push_front(std::move(decoded));
    for (; programs_.size() > kMostPrograms || words_ > kMostWords; programs_.pop_back()) {
      words_ -= programs_.back()->words.size();
    }
  }

 private:
  std::mutex mutex_;
  std::deque<std::shared_ptr<const Decoded>> programs_;
  size_t words_ = 0;
};

}  // namespace

std::shared_ptr<const Decoded> find_or_decode(const int64_t* words, int64_t count) {
  static Recent& recent = *new Recent;  // Never destroyed, since a call may still be running at exit.
  if (auto kept = recent.find(words, count)) return kept;
  const auto decoded = std::make_shared<Decoded>();
  decoded->flaw = decode(words, count, best_instruction_set(), decoded->program);
  if (!decoded->flaw.empty()) return decoded;
  decoded->words.assign(words, words + count);
  decoded->scratch_bytes = scratch_bytes(decoded->program);
  recent.keep(decoded);
  return decoded;
}

}  // namespace jgather::programs
