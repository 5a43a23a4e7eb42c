// Runs each set of kernels on its input, and writes the results to files named after the sets.
//   kernels FOLDER cast FROM TO        the values, and then a byte: whether they all fit
//   kernels FOLDER largest TYPE COUNT             for each run of so many values
//   kernels FOLDER quantize TYPE COUNT CODE       the same. A float32 divisor for each comes last.
#include "kernels/kernels.hpp"

#include <cstring>
#include <fstream>
#include <iostream>
#include <iterator>

using namespace lazyload;

int main(int, char** arguments) {
  std::vector<u8> input(1);  // so that nothing is aligned
  input.insert(input.end(), std::istreambuf_iterator<char>(std::cin), {});
  const Type type = static_cast<Type>(std::stoi(arguments[3]));
  const u64 count = (input.size() - 1) / float_bytes(type);
  for (const Kernels* set : all_kernels()) {
    std::vector<u8> output(1);
    if (std::string(arguments[2]) == "cast") {
      const Type to = static_cast<Type>(std::stoi(arguments[4]));
      output.resize(1 + count * float_bytes(to));
      output.push_back(set->cast(to, &output[1], type, &input[1], count));
      if (set->stream_wide && to == Type::kFloat32 && float_bytes(type) == 2) {
        std::vector<u8> streamed(4 * count + 64);
        for (const u64 offset : {0, 1, 4, 28, 60}) {
          std::fill(streamed.begin(), streamed.end(), 7);
          set->stream_wide(&streamed[offset], type, &input[1], count);
          if (std::memcmp(&streamed[offset], &output[1], 4 * count)) return 1;
          if (streamed[offset + 4 * count] != 7) return 1;
        }
      }
    } else if (std::string(arguments[2]) == "largest") {
      std::vector<u32> bits(count / std::stoul(arguments[4]));
      set->largest(bits.data(), type, &input[1], bits.size(), count / bits.size());
      output.resize(1 + 4 * bits.size());
      std::memcpy(&output[1], bits.data(), 4 * bits.size());
    } else {
      const u64 run = std::stoul(arguments[4]);
      const Code code = static_cast<Code>(std::stoi(arguments[5]));
      std::vector<float> divisors((input.size() - 1) / (run * float_bytes(type) + 4));
      std::memcpy(divisors.data(), &*(input.end() - 4 * divisors.size()), 4 * divisors.size());
      output.resize(1 + divisors.size() * run * code_bits(code) / 8);
      set->quantize(code, &output[1], type, &input[1], divisors.size(), run, divisors.data());
    }
    std::ofstream(std::string(arguments[1]) + "/" + set->name, std::ios::binary)
        .write(reinterpret_cast<const char*>(&output[1]), output.size() - 1);
  }
}
