// A stand-in for a PhiloxRandom kernel, on the CPU: it writes the float32 output of a case of
// `jaxcube golden philox`. The key and the counter are given as 32-bit words, lowest first.
//
//   c++ -std=c++17 -O2 philox_kernel.cpp -o kernel && cd case
//   ../kernel ROWS COLUMNS STRIDE KEY0 KEY1 COUNTER0 COUNTER1 COUNTER2 COUNTER3

#include <array>
#include <cstdint>
#include <fstream>
#include <string>
#include <vector>

using Words = std::array<uint32_t, 4>;
constexpr size_t GUARD = 256;  // zeros after the result

Words advanced(Words counter, uint64_t blocks) {
    for (uint32_t& word : counter) {
        blocks += word;
        word = uint32_t(blocks);
        blocks >>= 32;
    }
    return counter;
}

Words philox(Words c, uint32_t k0, uint32_t k1) {
    for (int round = 0; round < 10; ++round) {
        const uint64_t p = 0xD2511F53ull * c[0], q = 0xCD9E8D57ull * c[2];
        c = {uint32_t(q >> 32) ^ c[1] ^ k0, uint32_t(q), uint32_t(p >> 32) ^ c[3] ^ k1, uint32_t(p)};
        k0 += 0x9E3779B9, k1 += 0xBB67AE85;
    }
    return c;
}

int main(int argc, char** argv) {
    if (argc != 10) return 2;
    auto number = [&](int place) { return uint32_t(std::stoul(argv[place], nullptr, 0)); };
    const size_t rows = number(1), columns = number(2), stride = number(3);
    const Words counter = {number(6), number(7), number(8), number(9)};

    std::vector<float> out(rows * columns + GUARD);
    for (size_t i = 0; i < rows; ++i)
        for (size_t j = 0; j < columns; j += 4) {
            const Words words = philox(advanced(counter, (i * stride + j) / 4), number(4), number(5));
            for (size_t w = 0; w < 4; ++w) out[i * columns + j + w] = (words[w] & 0x7FFFFF) * 0x1p-23f;
        }
    std::ofstream file("output/output.bin", std::ios::binary);
    return !file.write(reinterpret_cast<char*>(out.data()), out.size() * sizeof(float)).flush();
}
