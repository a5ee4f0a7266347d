// A work item scales one row to a mean square of 1. The variance takes a pass of its own, because
// `mean(x * x) - mean * mean` loses its digits when the mean is large.
KERNEL void norm(global const long *axes, long rank, TENSOR(float, y), TENSOR(float, x), float epsilon) {
    Row row = find_row(get_global_id(0), axes, rank);
#if $centred
    FOLD(sum, ADD, 0.0f, a)
    float mean = sum / row.length;
#else
    float mean = 0;
#endif
    FOLD(squares, ADD, 0.0f, (a - mean) * (a - mean))
    float scale = 1 / sqrt(squares / row.length + epsilon);
    WRITE_ROW((a - mean) * scale)
}
