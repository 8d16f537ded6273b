// Reads an array as fast as one core can, for Python to call from a thread on each.
#include <cstdint>

// One word of each cache line, from `streams` parts in turn: the hardware prefetcher serves several best.
extern "C" std::uint64_t read_lines(const std::uint64_t* words, std::int64_t count, std::int64_t streams) {
  const std::int64_t part = count / streams / 8 * 8 - 8 * 17;  // Keeps the parts out of each other's cache sets.
  std::uint64_t sum = 0;
  for (std::int64_t i = 0; i < part; i += 8) {
    for (std::int64_t stream = 0; stream < streams; ++stream) {
      __builtin_prefetch(words + stream * part + i + 64);
      sum += words[stream * part + i];
    }
  }
  return sum;
}
