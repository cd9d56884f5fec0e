// A stand-in for a matmul kernel, on the CPU: it follows the tiling of a float16 case that
// `jaxcube golden matmul` wrote, core by core and tile by tile.
//
//   c++ -std=c++17 -O2 matmul_kernel.cpp -o kernel && cd case && ../kernel

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <stdexcept>
#include <string>
#include <vector>

using half = _Float16;
constexpr int BLOCK_K = 64;  // terms that one step adds to the accumulator

struct Tiling {  // the first fields of TCubeTiling
    int32_t cores, M, N, K, Kb, coreM, coreN, coreK, baseM, baseN, baseK, depthsAndSteps[4], isBias;
};

template <class T>
std::vector<T> load(const std::string& path, size_t count) {
    std::vector<T> values(count);
    std::ifstream file(path, std::ios::binary);
    if (!file.read(reinterpret_cast<char*>(values.data()), count * sizeof(T)))
        throw std::runtime_error("cannot read " + path);
    return values;
}

int main() {
    const Tiling t = load<Tiling>("input/input_tiling.bin", 1)[0];
    const int M = t.M, N = t.N, K = t.K, coresDown = (M + t.coreM - 1) / t.coreM;
    const auto a = load<half>("input/x1_gm.bin", M * K), b = load<half>("input/x2_gm.bin", K * N);
    const auto bias = t.isBias ? load<float>("input/bias_gm.bin", N) : std::vector<float>(N);
    std::vector<half> c(M * N);
    std::vector<float> accumulator(t.baseM * t.baseN);

    auto tile = [&](int top, int bottom, int left, int right) {
        std::fill(accumulator.begin(), accumulator.end(), 0.0f);
        for (int i = top; i < bottom; ++i)
            for (int j = left; j < right; ++j) {
                float& sum = accumulator[(i - top) * t.baseN + j - left];
                for (int k0 = 0; k0 < K; k0 += BLOCK_K)
                    for (int k = k0; k < std::min(k0 + BLOCK_K, K); ++k)
                        sum += float(a[i * K + k]) * float(b[k * N + j]);
                c[i * N + j] = half(sum + bias[j]);
            }
    };
    for (int core = 0; core < t.cores; ++core) {
        const int m0 = core % coresDown * t.coreM, m1 = std::min(m0 + t.coreM, M);
        const int n0 = core / coresDown * t.coreN, n1 = std::min(n0 + t.coreN, N);
        for (int i = m0; i < m1; i += t.baseM)
            for (int j = n0; j < n1; j += t.baseN)
                tile(i, std::min(i + t.baseM, m1), j, std::min(j + t.baseN, n1));
    }
    std::ofstream file("output/output.bin", std::ios::binary);
    return !file.write(reinterpret_cast<char*>(c.data()), c.size() * sizeof(half)).flush();
}
