#include "set_aside.h"

#include <algorithm>
#include <cstring>

namespace jgather::programs {
namespace {

float* row_of(const float* record, const Access& access, char* const* outputs) {
  uint32_t id;
  std::memcpy(&id, record, sizeof(id));
  if (id >= access.rows) return nullptr;
  return reinterpret_cast<float*>(outputs[access.array]) + id * access.width + access.column;
}

}  // namespace

void set_aside(const Access& access, const Block& block, uint32_t id) {
  float* const record = block.records + access.record;
  std::memcpy(record, &id, sizeof(id));
  if (float* const row = row_of(record, access, block.outputs)) {
    std::copy_n(row, access.columns, record + 1);
    std::fill_n(row, access.columns, 0.0f);
  }
}

void add_back(const Program& program, const float* records, int64_t stretches, char* const* outputs) {
  for (const Access& access : program.accesses) {
    if (access.record < 0) continue;
    const auto record = [&](int64_t stretch) {
      return records + stretch * program.record_floats + access.record;
    };
    for (int64_t stretch = 0; stretch < stretches;) {
      // Records of one row in turn, such as all those of a total, are rounded once.
      float* const row = row_of(record(stretch), access, outputs);
      double sums[kMaxColumns] = {};
      for (; stretch < stretches && row_of(record(stretch), access, outputs) == row; ++stretch) {
        for (int i = 0; row && i < access.columns; ++i) sums[i] += record(stretch)[1 + i];
      }
      for (int i = 0; row && i < access.columns; ++i) row[i] += sums[i];
    }
  }
}

}  // namespace jgather::programs
