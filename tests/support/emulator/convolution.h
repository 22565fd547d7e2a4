// What the FP32 convolutions need beyond fp32.h, and then the file that CONVOLUTION_SOURCE names.
inline float rsqrtf(float x) { return reciprocal_root(x); }
template <class T> T* settled(T* pointer) { return pointer; }
inline void prefetch_range(const void*, int) {}
inline bool is_elected() { return threadIdx.x % 32 == 0; }
inline float larger(float one, float other) { return one != one || one > other ? one : other; }
inline void store_shared(Address place, const unsigned* four) { std::memcpy(shared_bytes + place, four, 16); }

inline unsigned as_tf32(float x) {
    const unsigned bits = std::bit_cast<unsigned>(x);
    return x == x ? bits + 0xfff + (bits >> 13 & 1) & ~0x1fff : 0x7fffffff;
}

inline unsigned& swizzled_word(Address place) {
    return *reinterpret_cast<unsigned*>(shared_bytes + (place ^ (place >> 3 & 0x70)));
}

// As tests encode it, with four axes.
struct Boxes {
    const float* numbers;
    int sizes[4], strides[4], box[4], steps[4];
};

inline void load_box(Address to, const TensorMap& map, int first, int second, int third, int fourth, Address barrier) {
    const Boxes& of = reinterpret_cast<const Boxes&>(map);
    const int corner[] = {first, second, third, fourth};
    int counts[4], total = 1;
    for (int axis = 0; axis < 4; ++axis) total *= counts[axis] = (of.box[axis] - 1) / of.steps[axis] + 1;
    for (int at = 0; at < total; ++at) {
        long offset = 0;
        bool exists = true;
        for (int axis = 0, rest = at; axis < 4; rest /= counts[axis++]) {
            const int place = corner[axis] + rest % counts[axis] * of.steps[axis];
            exists &= place >= 0 && place < of.sizes[axis];
            offset += place * of.strides[axis];
        }
        swizzled_word(to + 4 * at) = exists ? as_tf32(of.numbers[offset]) : 0;
    }
    expect_bytes(barrier, -4 * total);
    if (phases_at(barrier).bytes == 0) arrive(barrier);
}

inline void load_box(Address to, const TensorMap& map, int first, int second, int third, Address barrier) {
    load_box(to, map, first, second, third, 0, barrier);
}

#ifdef MMA_N
// The warp's lanes leave it together, since one of them then gives the operands back.
inline void multiply(float* sums, unsigned long long a, unsigned long long b, int adds) {
    const auto number = [](unsigned long long operand, int row, int term) {
        const Address place = 16 * (operand & 0x3fff) + row / 8 * 16 * (operand >> 32 & 0x3fff) + row % 8 * 128;
        return __uint_as_float(swizzled_word(place + 4 * term) & ~0x1fff);
    };
    for (int sum = 0; sum < MMA_N / 2; ++sum) {
        const int row = threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4 + sum / 2 % 2 * 8;
        const int column = sum / 4 * 8 + threadIdx.x % 4 * 2 + sum % 2;
        if (!adds) sums[sum] = 0;
        for (int term = 0; term < 8; ++term) sums[sum] += number(a, row, term) * number(b, column, term);
    }
    __syncwarp();
}
#endif

#include CONVOLUTION_SOURCE
