// A stand-in for a FlatQuant kernel, on the CPU: it reads a float16 case that `jaxcube golden
// flat-quant` wrote, and saves the two files that `jaxcube compare` judges.
//
//   c++ -std=c++17 -O2 flat_quant_kernel.cpp -o kernel && ./kernel case

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <string>
#include <vector>

#pragma pack(push, 1)
struct Tiling {
    uint8_t dataType, hasP2;
    int64_t K, M, N, iterBatch;
    float clipRatio, dstTypeMax, invDstTypeMax;
    int32_t matmulTilingL[50], matmulTilingR[50];
    int64_t groupNum, groupListType;
};
#pragma pack(pop)
static_assert(sizeof(Tiling) == 462);

void require(bool condition, const std::string& message) {
    if (!condition) std::cerr << message << '\n', std::exit(2);
}

template <class T>
std::vector<T> load(const std::string& path, size_t count) {
    std::vector<T> values(count);
    std::ifstream file(path, std::ios::binary);
    file.read(reinterpret_cast<char*>(values.data()), count * sizeof(T));
    require(file.good(), "cannot read " + path);
    return values;
}

template <class T>
void save(const std::string& path, const std::vector<T>& values) {
    std::ofstream file(path, std::ios::binary);
    file.write(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T));
    require(file.flush().good(), "cannot write " + path);
}

std::vector<float> loadHalves(const std::string& path, size_t count) {
    std::vector<float> values;
    for (uint16_t bits : load<uint16_t>(path, count)) {
        int exponent = bits >> 10 & 31, fraction = bits & 1023;
        float size = std::ldexp(fraction + (exponent ? 1024 : 0), std::max(exponent, 1) - 25);
        if (exponent == 31) size = fraction ? NAN : INFINITY;
        values.push_back(bits >> 15 ? -size : size);
    }
    return values;
}

// The nearest float16, ties to even.
float half(float value) {
    if (value == 0 || !std::isfinite(value)) return value;
    int unit = std::max(std::ilogb(value), -14) - 10;
    float rounded = std::ldexp(std::rint(std::ldexp(value, -unit)), unit);
    return std::abs(rounded) > 65504 ? value * INFINITY : rounded;
}

int main(int argc, char** argv) {
    require(argc == 2, "usage: kernel FOLDER");
    auto path = [&](const std::string& name) {
        return argv[1] + ("/float16_" + name + "_flat_quant.bin");
    };
    const Tiling tiling = load<Tiling>(path("input_tiling"), 1)[0];
    const size_t K = tiling.K, M = tiling.M, N = tiling.N;
    require(M > 1 && tiling.groupNum == 0, "this example takes M above 1, and no group list");
    const auto x = loadHalves(path("input_x"), K * M * N);
    const auto p1 = loadHalves(path("input_kronecker_p1"), M * M);
    const auto p2 = loadHalves(path("input_kronecker_p2"), N * N);

    std::vector<float> scales(K), u(M * N), y(M * N);
    std::vector<uint8_t> codes(K * M * N / 2);
    for (size_t k = 0; k < K; ++k) {
        for (size_t i = 0; i < M; ++i)
            for (size_t j = 0; j < N; ++j) {
                float sum = 0;
                for (size_t l = 0; l < N; ++l) sum += x[(k * M + i) * N + l] * p2[l * N + j];
                u[i * N + j] = half(sum);
            }
        float peak = 0;
        for (size_t i = 0; i < M; ++i)
            for (size_t j = 0; j < N; ++j) {
                float sum = 0;
                for (size_t l = 0; l < M; ++l) sum += p1[i * M + l] * u[l * N + j];
                y[i * N + j] = half(sum);
                peak = std::isnan(sum) ? sum : std::max(peak, std::abs(y[i * N + j]));
            }
        scales[k] = peak * tiling.clipRatio / 7;
        for (size_t i = 0; i < M * N; ++i) {
            float nearest = std::rint(half(y[i] * (7 / tiling.clipRatio / peak)));
            int code = std::isnan(nearest) ? 0 : std::clamp(nearest, -8.0f, 7.0f);
            codes[(k * M * N + i) / 2] |= (code & 15) << (i % 2 ? 4 : 0);
        }
    }
    save(path("output_quant_scale"), scales);
    save(path("output_out"), codes);
}
