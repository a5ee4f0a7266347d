// A work item reduces one row to one number.
KERNEL void reduce(global const long *axes, long rank, TENSOR(float, y), TENSOR(float, x)) {
    Row row = find_row(get_global_id(0), axes, rank);
    FOLD(result, $combine, $neutral, a)
    y[y_start + row.start[0]] = $finish;
}
