// Runs each set of kernels on its input, and writes the results to files named after the sets.
//   kernels FOLDER cast FROM TO        the values, and then a byte: whether they all fit
//   kernels FOLDER quantize TYPE BITS COLUMNS   for each row, `largest` and then its values over
//   0.01
#include "kernels/kernels.hpp"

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
    } else {
      const int bits = std::stoi(arguments[4]);
      const u64 columns = std::stoul(arguments[5]);
      for (u64 at = 0; at < count; at += columns) {
        const u8* row = &input[1 + at * float_bytes(type)];
        const u32 largest = set->largest(type, row, columns);
        for (int shift = 0; shift < 32; shift += 8)
          output.push_back(static_cast<u8>(largest >> shift));
        output.resize(output.size() + columns * bits / 8);
        set->quantize(bits, &*(output.end() - columns * bits / 8), type, row, columns, 0.01f);
      }
    }
    std::ofstream(std::string(arguments[1]) + "/" + set->name, std::ios::binary)
        .write(reinterpret_cast<const char*>(&output[1]), output.size() - 1);
  }
}
