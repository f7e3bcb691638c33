#include "functions.h"
#include "product.h"

/* A 3x3 convolution at stride 1 with a quarter of the multiplications: Winograd's F(4x4, 3x3), at the points 0,
 * +-2/3, +-3/2 and infinity. Each 6x6 patch is transformed, its 36 positions are multiplied by transformed weights,
 * and the sums are transformed back to 4x4 outputs. */
#define NEAR (2.0f / 3)
#define FAR 1.5f

INLINE void to_points(const vec *d, int s, vec *v) {
    const vec even_near = d[4 * s] - FAR * FAR * d[2 * s], odd_near = d[3 * s] - FAR * FAR * d[s];
    const vec even_far = d[4 * s] - NEAR * NEAR * d[2 * s], odd_far = d[3 * s] - NEAR * NEAR * d[s];
    v[0] = d[0] + even_near - NEAR * NEAR * d[2 * s];
    v[1] = even_near + NEAR * odd_near, v[2] = even_near - NEAR * odd_near;
    v[3] = even_far + FAR * odd_far, v[4] = even_far - FAR * odd_far;
    v[5] = d[s] + d[5 * s] - (NEAR * NEAR + FAR * FAR) * d[3 * s];
}

INLINE void from_points(const vec *d, int s, vec *v) {
    const vec even_near = d[s] + d[2 * s], odd_near = d[s] - d[2 * s];
    const vec even_far = d[3 * s] + d[4 * s], odd_far = d[3 * s] - d[4 * s];
    v[0] = d[0] + even_near + even_far;
    v[1] = NEAR * odd_near + FAR * odd_far;
    v[2] = NEAR * NEAR * even_near + FAR * FAR * even_far;
    v[3] = NEAR * NEAR * NEAR * odd_near + FAR * FAR * FAR * odd_far + d[5 * s];
}

typedef struct { int image, row, column; } corner;

INLINE corner patch_corner(const layer *l, int patch) {
    const int across = blocks(l->out_width, 4), each = across * blocks(l->out_height, 4);
    const corner c = {patch / each, patch % each / across * 4, patch % across * 4};
    return c;
}

/* The positions of a patch go `apart` floats from each other. */
static void read_patch(const layer *l, const float *x, corner c, float *points, ptrdiff_t apart) {
    const int top = c.row - l->top, left = c.column - l->left, channels = l->channels;
    const int inside = top >= 0 && top + 6 <= l->height && left >= 0 && left + 6 <= l->width;
    const ptrdiff_t row = (ptrdiff_t)l->width * channels, start = (c.image * l->height + top) * row + left * channels;
    for (int channel = 0; channel < channels; channel += LANES) {
        vec line[6], half[36];
        UNROLLED for (int i = 0; i < 6; i++) {
            const int row_inside = top + i >= 0 && top + i < l->height;
            UNROLLED for (int j = 0; j < 6; j++) {
                const int present = inside || (row_inside && left + j >= 0 && left + j < l->width);
                line[j] = present ? load(x + (start + i * row + j * channels + channel)) : splat(0);
            }
            to_points(line, 1, half + 6 * i);
        }
        UNROLLED for (int j = 0; j < 6; j++) {
            to_points(half + j, 6, line);
            UNROLLED for (int i = 0; i < 6; i++) store(points + (6 * i + j) * apart + channel, line[i], LANES);
        }
    }
}

static void write_patch(const layer *l, const float *sums, ptrdiff_t apart, corner c, int output, int count,
                        const float *residual, float *y) {
    const int rows = smaller(4, l->out_height - c.row), columns = smaller(4, l->out_width - c.column);
    const ptrdiff_t pitch = l->outputs, row = l->out_width * pitch;
    const ptrdiff_t start = (c.image * l->out_height + c.row) * row + c.column * pitch + output;
    const float low = l->low, high = l->high;
    for (int channel = 0; channel < count; channel += LANES) {
        const vec bias = load(l->bias + output + channel);
        vec line[6], half[24];
        UNROLLED for (int j = 0; j < 6; j++) {
            UNROLLED for (int i = 0; i < 6; i++) line[i] = load(sums + (6 * i + j) * apart + channel);
            from_points(line, 1, half + 4 * j);
        }
        for (int i = 0; i < rows; i++) {
            from_points(half + i, 4, line);
            UNROLLED for (int j = 0; j < 4; j++) {
                const ptrdiff_t place = start + i * row + j * pitch + channel;
                if (j >= columns) continue;
                line[j] += residual ? bias + load(residual + place) : bias;
                store(y + place, clamp(line[j], low, high), count - channel);
            }
        }
    }
    for (int i = 0; i < rows; i++) finish(l, y + start + i * row, columns, count, pitch);
}

/* An item is `span` patches by CHUNK outputs. The weights are [chunk][position][block of outputs][input][16].
 * The scratch memory holds the 36 positions of the inputs and then of the sums, `x_step` and `y_row` floats apart. */
KERNEL(winograd) {
    const int patches = l->images * blocks(l->out_height, 4) * blocks(l->out_width, 4);
    const int chunks = blocks(l->outputs, CHUNK);
    const int inputs = blocks(l->channels, BLOCK) * BLOCK, pitch = smaller(CHUNK, blocks(l->outputs, BLOCK) * BLOCK);
    float *points = (float *)scratch_, *sums = points + 36 * l->x_step;
    const float *x[MOST_SPAN];
    product m = {NULL, NULL, {1, 1, l->channels, 0, 0}, pitch, -INFINITY, INFINITY};
    for (int item = first; item < last; item++) {
        const int start = item / chunks * l->span, count = smaller(l->span, patches - start);
        const int output = item % chunks * CHUNK, outputs = smaller(CHUNK, l->outputs - output);
        const int packed = blocks(outputs, BLOCK) * BLOCK;
        for (int i = 0; i < count && (item == first || output == 0); i++)
            read_patch(l, (const float *)x_, patch_corner(l, start + i), points + i * inputs, l->x_step);
        for (int position = 0; position < 36; position++) {
            for (int i = 0; i < count; i++) x[i] = points + position * l->x_step + i * inputs;
            m.weights = (const float *)l->weights + (ptrdiff_t)(36 * output + position * packed) * l->channels;
            multiply(&m, x, count, packed, NULL, sums + position * l->y_row);
        }
        for (int i = 0; i < count; i++)
            write_patch(l, sums + i * pitch, l->y_row, patch_corner(l, start + i), output, outputs,
                        (const float *)other_, (float *)y_);
    }
}
