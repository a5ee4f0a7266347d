// Kernels work on vectors of 16 lanes. `load_float` reads `count` elements that lie `step` apart, and
// leaves the other lanes 0. These use plain operators, since `vload16` is a slow call on PoCL.
#define LANES 16
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("unroll")

#define DEFINE_LANES(T)                                                       \
    typedef struct __attribute__((packed)) { T##16 all; } unaligned_##T;      \
    typedef union { T##16 all; T lane[LANES]; } lanes_##T;                    \
                                                                              \
    INLINE T##16 load_##T(global const T *from, long step, long count) {      \
        if (step == 1 && count >= LANES)                                      \
            return ((global const unaligned_##T *)from)->all;                 \
        if (step == 0 && count >= LANES)                                      \
            return (T##16)(*from);                                            \
        lanes_##T v = {(T##16)(0)};                                           \
        for (int i = 0; i < LANES && i < count; i++)                          \
            v.lane[i] = from[i * step];                                       \
        return v.all;                                                         \
    }                                                                         \
                                                                              \
    INLINE void store_##T(T##16 value, global T *to, long step, long count) { \
        lanes_##T v = {value};                                                \
        if (step == 1 && count >= LANES)                                      \
            ((global unaligned_##T *)to)->all = value;                        \
        else                                                                  \
            for (int i = 0; i < LANES && i < count; i++)                      \
                to[i * step] = v.lane[i];                                     \
    }

// Every tensor arrives as a buffer and the index of its first element in that buffer.
#define TENSOR(T, name) global T *name, long name##_start

// Unlike `max` and `min`, these give NaN if either side is NaN.
#define LARGER(a, b) (((a) > (b)) | ((a) != (a)) ? (a) : (b))
#define SMALLER(a, b) (((a) < (b)) | ((a) != (a)) ? (a) : (b))

// Without this, LLVM splits each vector in two on CPUs that have AVX-512.
#ifdef __AVX512F__
#define KERNEL __attribute__((min_vector_width(512))) kernel
#else
#define KERNEL kernel
#endif
