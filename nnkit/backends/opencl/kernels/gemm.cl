// y = activation(x @ w + bias), for a batch of matrices.
//
// w is packed in panels of PANEL columns, so that the loop over the depth reads it in order. x is read
// through two tables: where each row starts, and where each run of a row's elements starts. A plain matrix
// has one run per row. A convolution's row is a window of the image, with a run for each line of it.
//
// A work item takes BLOCK rows of one panel, a tile at a time. A tile's sums stay in registers, and each
// vector of w that is loaded serves all of the tile's rows.
#define PANEL $panel
#define BLOCK $block
#ifdef __AVX512F__
#define TILE_ROWS 8 // 16 of the 32 registers
#define TILE_VECTORS 2
#else
#define TILE_ROWS 6 // 12 of AVX2's 16 registers, at two per vector
#define TILE_VECTORS 1
#endif
#define EACH_ROW(r) UNROLLED for (int r = 0; r < TILE_ROWS; r++)
#define EACH_VECTOR(v) UNROLLED for (int v = 0; v < TILE_VECTORS; v++)

typedef struct { long y, x, w, bias; } MatrixStart;
typedef struct { long y, x; } RowStart;

KERNEL void gemm(TENSOR(float, y), TENSOR(float, x), TENSOR(float, w), TENSOR(float, bias),
                 global const MatrixStart *matrices, global const RowStart *rows, global const long *runs,
                 long row_count, long column_count, long run_count, long run_length,
                 long y_step, long x_step, long bias_step, long panel_axis) {
    long panel = get_global_id(panel_axis), block = get_global_id(1 - panel_axis);
    MatrixStart matrix = matrices[get_global_id(2)];
    y += y_start + matrix.y;
    x += x_start + matrix.x;
    w += w_start + matrix.w + panel * run_count * run_length * PANEL;
    bias += bias_start + matrix.bias;

    for (long top = block * BLOCK; top < (block + 1) * BLOCK && top < row_count; top += TILE_ROWS)
        for (long left = panel * PANEL; left < (panel + 1) * PANEL && left < column_count;
             left += TILE_VECTORS * LANES) {
            float16 sums[TILE_ROWS][TILE_VECTORS];
            global const float *row[TILE_ROWS];
            EACH_ROW(r) {
                row[r] = x + rows[top + r < row_count ? top + r : top].x; // spare rows repeat the first
                EACH_VECTOR(v) sums[r][v] = 0;
            }

            global const float16 *weights = (global const float16 *)(w + left % PANEL);
            for (long run = 0; run < run_count; run++)
                for (long k = 0, at = runs[run]; k < run_length; k++, at += x_step) {
                    EACH_ROW(r) EACH_VECTOR(v) sums[r][v] += row[r][at] * weights[v];
                    weights += PANEL / LANES;
                }

            // The loop below is not unrolled, so it reads a copy: indexing `sums` would put it in memory.
            float16 tile[TILE_ROWS][TILE_VECTORS];
            EACH_ROW(r) EACH_VECTOR(v) tile[r][v] = sums[r][v];
            for (long v = 0, column = left; v < TILE_VECTORS && column < column_count; v++, column += LANES) {
                float16 b = load_float(bias + column * bias_step, bias_step, column_count - column);
                for (long r = 0; r < TILE_ROWS && top + r < row_count; r++) {
                    float16 a = tile[r][v] + b;
                    global float *to = y + rows[top + r].y + column * y_step;
                    store_float($activation, to, y_step, column_count - column);
                }
            }
        }
}
