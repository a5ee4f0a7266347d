// Winograd F(4x4, 3x3), first step: each 6x6 patch d of the image becomes Bt d B. The 36 cells go to 36
// matrices of [tiles, channels], which `gemm` multiplies by the transformed filter.
// A work item takes one tile.

// Bt times six vectors that lie `step` apart, in place.
INLINE void transform(float16 *d, int step) {
    float16 d0 = d[0], d1 = d[step], d2 = d[2 * step], d3 = d[3 * step], d4 = d[4 * step], d5 = d[5 * step];
    d[0] = 4 * d0 - 5 * d2 + d4;
    d[step] = (d4 - 4 * d2) + (d3 - 4 * d1);
    d[2 * step] = (d4 - 4 * d2) - (d3 - 4 * d1);
    d[3 * step] = (d4 - d2) + 2 * (d3 - d1);
    d[4 * step] = (d4 - d2) - 2 * (d3 - d1);
    d[5 * step] = 4 * d1 - 5 * d3 + d5;
}

KERNEL void winograd_input(TENSOR(float, cells), long cell_step, TENSOR(float, x), long height, long width,
                           long channels, long image_step, long row_step, long column_step,
                           long channel_step, long pad_top, long pad_left) {
    long across = get_global_id(0), down = get_global_id(1), image = get_global_id(2);
    long tile = (image * get_global_size(1) + down) * get_global_size(0) + across;
    x += x_start + image * image_step;
    cells += cells_start + tile * channels;

    for (long c = 0; c < channels; c += LANES) {
        float16 d[36];
        for (int i = 0; i < 6; i++)
            for (int j = 0; j < 6; j++) {
                long row = 4 * down + i - pad_top, column = 4 * across + j - pad_left;
                long at = row * row_step + column * column_step + c * channel_step;
                bool inside = row >= 0 && row < height && column >= 0 && column < width;
                d[6 * i + j] = inside ? load_float(x + at, channel_step, channels - c) : (float16)(0);
            }
        for (int j = 0; j < 6; j++)
            transform(d + j, 6);
        for (int i = 0; i < 6; i++)
            transform(d + 6 * i, 1);
        for (int cell = 0; cell < 36; cell++)
            store_float(d[cell], cells + cell * cell_step + c, 1, channels - c);
    }
}
