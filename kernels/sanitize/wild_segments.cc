// Runs the kernels of segment statistics on ids of any value.
#include "harness.h"
#include "statistics/problem.h"

int main() {
  using namespace jgather;
  std::mt19937_64 random(0);
  int64_t call = 0;
  for (const Statistic statistic : {Statistic::kArgmax, Statistic::kArgmin, Statistic::kMoments}) {
    for (const Dtype dtype : {Dtype::kFloat32, Dtype::kFloat64}) {
      for (const int64_t width : {1, 2, 3, 4, 7, 47}) {
        // The last is large enough for threads and for tiles.
        for (const auto& [lookups, rows] :
             {std::pair{1, 1}, {513, 7}, {70'000 / (1 + width / 2), 20'000 / width}}) {
          const StatisticsProblem problem{statistic, dtype, lookups, rows, width, Start::kEmpty, kMaxThreads};
          const std::vector<Bytes> inputs{
              as_bytes(wild_ids(random, lookups, rows)),
              random_numbers(random, lookups * width * bytes_of(dtype), bytes_of(dtype))};
          checked_result<StatisticsFamily>(problem, inputs, call++);
        }
      }
    }
  }
  std::printf("%ld statistics with wild ids stayed inside their arrays\n", static_cast<long>(call));
}
