// One formula, applied element by element. With strides, the formula `a` is also a transpose, a slice or
// a broadcast. A work item takes one piece of one row.
KERNEL void map(global const long *axes, long rank, long piece, TENSOR($result, y)$parameters) {
    Row row = find_row(get_global_id(1), axes, rank);
    long first = get_global_id(0) * piece;
    for (long i = first; i < first + piece && i < row.length; i += LANES) {
        $loads
        store_$result($formula, AT(y, 0, i));
    }
}
