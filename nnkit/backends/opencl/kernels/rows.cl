// Tensors of one shape are walked row by row; a row runs along the last axis. `axes` has one record per
// axis, the last axis first: its size, then each tensor's stride. A stride of 0 broadcasts.
typedef struct { long length, start[TENSORS], step[TENSORS]; } Row;

INLINE Row find_row(ulong index, global const long *axes, long rank) {
    Row row;
    row.length = axes[0];
    UNROLLED for (int t = 0; t < TENSORS; t++) {
        row.start[t] = 0;
        row.step[t] = axes[1 + t];
    }
    for (long axis = 1; axis < rank; axis++) {
        axes += 1 + TENSORS;
        long position = index % axes[0];
        index /= axes[0];
        UNROLLED for (int t = 0; t < TENSORS; t++)
            row.start[t] += position * axes[1 + t];
    }
    return row;
}

// The lanes of tensor number `t` from position `i` of the row, as the arguments of a load or a store.
#define AT(name, t, i) name + name##_start + row.start[t] + (i) * row.step[t], row.step[t], row.length - (i)
