// Winograd F(4x4, 3x3), last step: a tile's 36 products m become the 4x4 results At m A.
// A work item takes one tile.

// At times six vectors that lie `step` apart. The four results replace the first four.
INLINE void transform(float16 *m, int step) {
    float16 sum12 = m[step] + m[2 * step], sum34 = m[3 * step] + m[4 * step];
    float16 gap12 = m[step] - m[2 * step], gap34 = m[3 * step] - m[4 * step];
    m[0] = m[0] + sum12 + sum34;
    m[step] = gap12 + 2 * gap34;
    m[2 * step] = sum12 + 4 * sum34;
    m[3 * step] = gap12 + 8 * gap34 + m[5 * step];
}

KERNEL void winograd_output(TENSOR(float, cells), long cell_step, TENSOR(float, y), long height, long width,
                            long channels, long image_step, long row_step, long column_step,
                            long channel_step, TENSOR(float, bias), long bias_step) {
    long across = get_global_id(0), down = get_global_id(1), image = get_global_id(2);
    long tile = (image * get_global_size(1) + down) * get_global_size(0) + across;
    y += y_start + image * image_step;
    cells += cells_start + tile * channels;

    for (long c = 0; c < channels; c += LANES) {
        float16 m[36];
        for (int cell = 0; cell < 36; cell++)
            m[cell] = load_float(cells + cell * cell_step + c, 1, channels - c);
        for (int j = 0; j < 6; j++)
            transform(m + j, 6);
        for (int i = 0; i < 4; i++)
            transform(m + 6 * i, 1);
        float16 b = load_float(bias + bias_start + c * bias_step, bias_step, channels - c);
        for (long i = 0, row = 4 * down; i < 4 && row < height; i++, row++)
            for (long j = 0, column = 4 * across; j < 4 && column < width; j++, column++) {
                long at = row * row_step + column * column_step + c * channel_step;
                float16 a = m[6 * i + j] + b;
                store_float($activation, y + at, channel_step, channels - c);
            }
    }
}
