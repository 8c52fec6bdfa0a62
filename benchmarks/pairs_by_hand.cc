// Lennard-Jones energy and its gradient over a padded list of pairs, as a C++ programmer would write them.
// interpreter.py compiles this for the machine at hand, and keeps the faster of the two loops.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <thread>
#include <vector>

namespace {

struct Pairs {
  const float* positions;
  const int32_t* senders;
  const int32_t* receivers;
  int32_t atoms;
  float box;
};

// Gives the pair's energy, and turns its offset into the energy's gradient.
inline float interact(float& x, float& y, float& z, float box, bool is_real) {
  x -= box * std::nearbyint(x / box);
  y -= box * std::nearbyint(y / box);
  z -= box * std::nearbyint(z / box);
  const float inverse = (is_real ? 1.0f : 0.0f) / (is_real ? x * x + y * y + z * z : 1.0f);
  const float sixth = inverse * inverse * inverse, slope = (12 - 24 * sixth) * sixth * inverse;
  x *= slope, y *= slope, z *= slope;
  return 2 * (sixth * sixth - sixth);
}

inline void add_to_ends(const Pairs& pairs, int64_t pair, float x, float y, float z, float* gradient) {
  if (pairs.senders[pair] >= pairs.atoms) return;
  float *sender = gradient + 3 * pairs.senders[pair], *receiver = gradient + 3 * pairs.receivers[pair];
  sender[0] += x, sender[1] += y, sender[2] += z;
  receiver[0] -= x, receiver[1] -= y, receiver[2] -= z;
}

inline void find_offset(const Pairs& pairs, int64_t pair, float& x, float& y, float& z) {
  const float* sender = pairs.positions + 3 * std::min(pairs.senders[pair], pairs.atoms - 1);
  const float* receiver = pairs.positions + 3 * std::min(pairs.receivers[pair], pairs.atoms - 1);
  x = sender[0] - receiver[0], y = sender[1] - receiver[1], z = sender[2] - receiver[2];
}

double one_by_one(const Pairs pairs, int64_t begin, int64_t end, float* gradient) {
  double energy = 0;
  for (int64_t pair = begin; pair < end; ++pair) {
    float x, y, z;
    find_offset(pairs, pair, x, y, z);
    energy += interact(x, y, z, pairs.box, pairs.senders[pair] < pairs.atoms);
    add_to_ends(pairs, pair, x, y, z, gradient);
  }
  return energy;
}

// The arithmetic has a loop of its own, which the compiler vectorises.
double in_blocks(const Pairs pairs, int64_t begin, int64_t end, float* gradient) {
  constexpr int kBlock = 256;
  double energy = 0;
  for (int64_t first = begin; first < end; first += kBlock) {
    const int count = std::min<int64_t>(kBlock, end - first);
    float x[kBlock], y[kBlock], z[kBlock], sum = 0;
    for (int i = 0; i < count; ++i) find_offset(pairs, first + i, x[i], y[i], z[i]);
    for (int i = 0; i < count; ++i)
      sum += interact(x[i], y[i], z[i], pairs.box, pairs.senders[first + i] < pairs.atoms);
    for (int i = 0; i < count; ++i) add_to_ends(pairs, first + i, x[i], y[i], z[i], gradient);
    energy += sum;
  }
  return energy;
}

}  // namespace

extern "C" double pairs_by_hand(const float* positions, const int32_t* senders, const int32_t* receivers,
                                int32_t atoms, int32_t count, float box, int32_t uses_blocks, int32_t threads,
                                float* gradient) {
  const Pairs pairs{positions, senders, receivers, atoms, box};
  std::vector<std::vector<float>> gradients(threads);
  std::vector<double> energies(threads);
  const auto work = [&](int64_t thread) {
    gradients[thread].resize(3 * atoms);
    energies[thread] = (uses_blocks ? in_blocks : one_by_one)(
        pairs, count * thread / threads, count * (thread + 1) / threads, gradients[thread].data());
  };
  std::vector<std::thread> others;
  for (int thread = 1; thread < threads; ++thread) others.emplace_back(work, thread);
  work(0);
  for (std::thread& other : others) other.join();
  double energy = 0;
  std::fill_n(gradient, 3 * atoms, 0.0f);
  for (int thread = 0; thread < threads; ++thread) {
    energy += energies[thread];
    for (int i = 0; i < 3 * atoms; ++i) gradient[i] += gradients[thread][i];
  }
  return energy;
}
