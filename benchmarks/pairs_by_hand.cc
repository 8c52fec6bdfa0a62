// Lennard-Jones energy and its gradient over a padded list of pairs, as a C++ programmer would write them.
// interpreter.py compiles this for the machine at hand, and keeps the faster of the two loops.
#include <algorithm>
#include <cmath>
#include <cstdint>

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

// A receiver's pairs come together, so its sum stays in registers until the next receiver's begin.
class Gradient {
 public:
  explicit Gradient(float* rows) : rows_(rows) {}
  ~Gradient() { flush(); }

  void add(const Pairs& pairs, int64_t pair, float x, float y, float z) {
    if (pairs.senders[pair] >= pairs.atoms) return;
    float* sender = rows_ + 3 * pairs.senders[pair];
    sender[0] += x, sender[1] += y, sender[2] += z;
    if (pairs.receivers[pair] != receiver_) {
      flush();
      receiver_ = pairs.receivers[pair];
    }
    x_ += x, y_ += y, z_ += z;
  }

 private:
  void flush() {
    float* receiver = rows_ + 3 * receiver_;
    receiver[0] -= x_, receiver[1] -= y_, receiver[2] -= z_;
    x_ = y_ = z_ = 0;
  }

  float* const rows_;
  int32_t receiver_ = 0;
  float x_ = 0, y_ = 0, z_ = 0;
};

inline void find_offset(const Pairs& pairs, int64_t pair, float& x, float& y, float& z) {
  const float* sender = pairs.positions + 3 * std::min(pairs.senders[pair], pairs.atoms - 1);
  const float* receiver = pairs.positions + 3 * std::min(pairs.receivers[pair], pairs.atoms - 1);
  x = sender[0] - receiver[0], y = sender[1] - receiver[1], z = sender[2] - receiver[2];
}

double one_by_one(const Pairs pairs, int64_t total, float* rows) {
  Gradient gradient(rows);
  double energy = 0;
  for (int64_t pair = 0; pair < total; ++pair) {
    float x, y, z;
    find_offset(pairs, pair, x, y, z);
    energy += interact(x, y, z, pairs.box, pairs.senders[pair] < pairs.atoms);
    gradient.add(pairs, pair, x, y, z);
  }
  return energy;
}

// The arithmetic has a loop of its own, which the compiler vectorises.
double in_blocks(const Pairs pairs, int64_t total, float* rows) {
  Gradient gradient(rows);
  constexpr int kBlock = 256;
  double energy = 0;
  for (int64_t first = 0; first < total; first += kBlock) {
    const int count = std::min<int64_t>(kBlock, total - first);
    float x[kBlock], y[kBlock], z[kBlock], sum = 0;
    for (int i = 0; i < count; ++i) find_offset(pairs, first + i, x[i], y[i], z[i]);
    for (int i = 0; i < count; ++i)
      sum += interact(x[i], y[i], z[i], pairs.box, pairs.senders[first + i] < pairs.atoms);
    for (int i = 0; i < count; ++i) gradient.add(pairs, first + i, x[i], y[i], z[i]);
    energy += sum;
  }
  return energy;
}

}  // namespace

extern "C" double pairs_by_hand(const float* positions, const int32_t* senders, const int32_t* receivers,
                                int32_t atoms, int32_t count, float box, int32_t uses_blocks,
                                float* gradient) {
  std::fill_n(gradient, 3 * atoms, 0.0f);
  return (uses_blocks ? in_blocks : one_by_one)({positions, senders, receivers, atoms, box}, count, gradient);
}
