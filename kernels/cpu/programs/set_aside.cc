#include "set_aside.h"

#include <algorithm>
#include <cstring>

namespace jgather::programs {
namespace {

int64_t place_of(const Access& access, int64_t target) {
  return access.record + target * (1 + access.columns);
}

float* row_of(const float* record, const Access& access, Range ids, char* const* outputs) {
  uint32_t id;
  std::memcpy(&id, record, sizeof(id));
  if (id < ids.begin || id >= ids.end) return nullptr;
  return reinterpret_cast<float*>(outputs[access.array]) + id * access.width + access.column;
}

}  // namespace

void pick_rows(const Access& access, const Block& block) {
  if (access.record < 0) return;
  for (int target = 0; target < access.targets; ++target) {
    const uint32_t id = access.id_registers[target].at(block, block.picked);
    std::memcpy(block.records + place_of(access, target), &id, sizeof(id));
  }
  if (!block.terms) set_aside(access, block, {0, access.rows});
}

void set_aside(const Access& access, const Block& block, Range ids) {
  for (int target = 0; access.record >= 0 && target < access.targets; ++target) {
    float* const record = block.records + place_of(access, target);
    if (float* const row = row_of(record, access, ids, block.outputs)) {
      std::copy_n(row, access.columns, record + 1);
      std::fill_n(row, access.columns, 0.0f);
    }
  }
}

void add_back(const Program& program, const float* records, int64_t stretches, Range rows,
              char* const* outputs) {
  std::vector<double> sums;
  for (const Access* access : program.reductions) {
    const Range ids = access->ids_within(rows);
    for (int target = 0; access->record >= 0 && ids.size() > 0 && target < access->targets; ++target) {
      const auto record = [&](int64_t stretch) {
        return records + stretch * program.record_floats + place_of(*access, target);
      };
      for (int64_t stretch = 0; stretch < stretches;) {
        // Records of one row in turn, such as all those of a total, are rounded once.
        float* const row = row_of(record(stretch), *access, ids, outputs);
        sums.assign(row ? access->columns : 0, 0);
        for (; stretch < stretches && row_of(record(stretch), *access, ids, outputs) == row; ++stretch) {
          for (size_t i = 0; i < sums.size(); ++i) sums[i] += record(stretch)[1 + i];
        }
        for (size_t i = 0; i < sums.size(); ++i) row[i] += sums[i];
      }
    }
  }
}

}  // namespace jgather::programs
