// The extremes of int32. Loops hold it in unsigned lanes, so that products wrap as they do in XLA.
#pragma once

#include "reducers.h"

namespace jgather {
namespace {

template <bool kIsMax>
struct IntegerExtreme : Reducer {
  static constexpr uint32_t kIdentity = kIsMax ? INT32_MIN : INT32_MAX;
  template <typename V>
  JGATHER_INLINE static V combine(V a, V b) {
    using Signed = decltype(a == b);
    const Signed x = (Signed)a, y = (Signed)b;
    return (V)(kIsMax ? (x > y ? x : y) : (x < y ? x : y));
  }
};

using IntegerMax = IntegerExtreme<true>;
using IntegerMin = IntegerExtreme<false>;

}  // namespace
}  // namespace jgather
