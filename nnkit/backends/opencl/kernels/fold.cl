// FOLD combines a whole row into the float `result`. `term` is a formula of `a`, the lanes of x.
// Blocks are combined apart and then together, so that rounding errors grow slowly on long rows.
#define BLOCK 4096
#define LANE_NUMBERS (int16)(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15)
#define ADD(a, b) ((a) + (b))
#define MULTIPLY(a, b) ((a) * (b))

#define FOLD(result, COMBINE, neutral, term)                                         \
    float result;                                                                    \
    {                                                                                \
        float16 total = neutral;                                                     \
        for (long first = 0; first < row.length; first += BLOCK) {                   \
            float16 block = neutral;                                                 \
            for (long i = first; i < first + BLOCK && i < row.length; i += LANES) {  \
                int count = row.length - i < LANES ? row.length - i : LANES;         \
                float16 a = load_float(AT(x, 1, i));                                 \
                float16 next = LANE_NUMBERS < count ? (term) : (float16)(neutral);   \
                block = COMBINE(block, next);                                        \
            }                                                                        \
            total = COMBINE(total, block);                                           \
        }                                                                            \
        float8 eight = COMBINE(total.lo, total.hi);                                  \
        float4 four = COMBINE(eight.lo, eight.hi);                                   \
        float2 two = COMBINE(four.lo, four.hi);                                      \
        result = COMBINE(two.lo, two.hi);                                            \
    }

// Writes a formula of `a`, the lanes of x, along the row of y.
#define WRITE_ROW(formula)                         \
    for (long i = 0; i < row.length; i += LANES) { \
        float16 a = load_float(AT(x, 1, i));       \
        store_float(formula, AT(y, 0, i));         \
    }
