// A sliding window that keeps channels apart: pools, depthwise convolution and resampling. `taps` says,
// for each cell of the window, how far it lies from the first cell in x and in the weights.
KERNEL void window(global const long *axes, long rank, long piece, TENSOR(float, y), TENSOR(float, x),
                   TENSOR(float, weights), TENSOR(float, extra), global const long2 *taps, long cells) {
    Row row = find_row(get_global_id(1), axes, rank);
    long first = get_global_id(0) * piece;
    for (long i = first; i < first + piece && i < row.length; i += LANES) {
        float16 total = $start;
        for (long cell = 0; cell < cells; cell++) {
            float16 a = load_float(taps[cell].x + AT(x, 1, i));
            float16 w = load_float(taps[cell].y + AT(weights, 2, i));
            total = $combine;
        }
        float16 b = load_float(AT(extra, 3, i));
        float16 a = $finish;
        store_float($activation, AT(y, 0, i));
    }
}
