// A work item takes one row. Subtracting the maximum keeps `exp` from overflowing.
KERNEL void softmax(global const long *axes, long rank, TENSOR(float, y), TENSOR(float, x)) {
    Row row = find_row(get_global_id(0), axes, rank);
    FOLD(top, LARGER, -INFINITY, a)
    FOLD(sum, ADD, 0.0f, exp(a - top))
    WRITE_ROW($formula)
}
