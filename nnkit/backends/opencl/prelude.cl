// ---- Placed before each kernel ----
// A product joins a sum only within one expression, which is how a kernel asks for it.
#pragma OPENCL FP_CONTRACT ON
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif

#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("clang loop unroll(disable) vectorize(disable) interleave(disable)")
#define BARRIER barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)

// On indices. PoCL would call the built-in functions for these, and not inline them.
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

// A division is slow, and may trap, so a compiler leaves it inside loops. This product does neither.
#define DIV(a, size) ((long)(mul_hi((ulong)(a) << 1, (ulong)size##_inverse) >> size##_shift))
#define FLOOR_DIV(a, size) ((a) < 0 ? ~DIV(~(a), size) : DIV(a, size))

// Vectors that may start at any element.
#define LOOSE(T)                                           \
    typedef T##2 __attribute__((aligned(4))) loose_##T##2; \
    typedef T##4 __attribute__((aligned(4))) loose_##T##4; \
    typedef T##8 __attribute__((aligned(4))) loose_##T##8; \
    typedef T##16 __attribute__((aligned(4))) loose_##T##16;
LOOSE(float) LOOSE(int) LOOSE(uint)

// OpenCL's own prefetch does nothing on a CPU.
#if defined(__x86_64__) || defined(__aarch64__)
#define PREFETCH(pointer) __builtin_prefetch((const void *)(ulong)(pointer), 0, 2)
#else
#define PREFETCH(pointer)
#endif

// Without this, LLVM splits each vector in two on CPUs that have AVX-512.
#ifdef __AVX512F__
#define KERNEL __attribute__((min_vector_width(512))) kernel
#else
#define KERNEL kernel
#endif
