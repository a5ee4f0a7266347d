// y[outer, j, inner] = x[outer, indices[j], inner]. The host has checked the indices.
// A work item takes `piece` indices.
KERNEL void take(TENSOR($element, y), TENSOR($element, x), TENSOR($index, indices), long count, long size,
                 long inner, long piece) {
    long outer = get_global_id(1), first = get_global_id(0) * piece;
    for (long j = first; j < first + piece && j < count; j++) {
        long index = indices[indices_start + j];
        global $element *from = x + x_start + (outer * size + (index < 0 ? index + size : index)) * inner;
        global $element *to = y + y_start + (outer * count + j) * inner;
        for (long i = 0; i < inner; i++)
            to[i] = from[i];
    }
}
