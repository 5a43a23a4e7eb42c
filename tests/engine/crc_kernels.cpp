// For slices of its input, prints the offset, the length, and the CRC by three routes per kernel.
#include <iostream>
#include <iterator>

#include "kernels/crc.hpp"

using namespace lazyload;

int main() {
  const std::vector<u8> data(std::istreambuf_iterator<char>(std::cin), {});
  for (const CrcKernel kernel : crc_kernels()) {
    for (u64 nbytes = 0; nbytes + 64 < data.size(); nbytes += 1 + nbytes / 300) {
      const u64 offset = nbytes * 7 % 64, lead = nbytes * 13 % 61, cut = nbytes / 3;
      const u8* from = &data[offset];
      std::vector<u8> copy(lead + nbytes + 1);
      const u32 head = kernel(0, nullptr, from, cut);
      const u32 copied = kernel(0, &copy[lead], from, nbytes);
      if (!std::equal(from, from + nbytes, &copy[lead]) || copy.back() != 0) return 1;
      const u32 continued = kernel(head, nullptr, from + cut, nbytes - cut);
      const u32 joined =
          crc32_shift(head, nbytes - cut) ^ kernel(0, nullptr, from + cut, nbytes - cut);
      std::cout << offset << ' ' << nbytes << ' ' << copied << ' ' << continued << ' ' << joined
                << '\n';
    }
  }
}
