// What nearly every kernel file includes. Parsing it takes longer than most files do, so it is done once.
#include "common/family.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif
