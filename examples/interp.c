/* Interpolation by coefficients, tiled as an accelerator kernel would be:
 *
 *     out[b, l, s] = sum over r of coefficient[b, l, r] * x[b, r, s]
 *
 * `bug` switches one mistake on, so that check_c_kernel.py can show how each is found.
 */
#include <complex.h>
#include <stddef.h>
#include <string.h>

#define TILE 32

enum bug { NONE, TAIL, STRIDE, OUT_OF_BOUNDS, WORKSPACE, CRASH };

typedef float complex value;

size_t workspace_size(void) { return TILE * sizeof(value); }

/* Strides are in elements. `out` is contiguous, and `sums` is the workspace. */
void interp(const value *x, const ptrdiff_t *x_strides, const value *coefficient,
            const ptrdiff_t *c_strides, value *out, value *sums, int batches, int pilots,
            int symbols, int subcarriers, enum bug bug) {
    ptrdiff_t pitch = bug == STRIDE ? subcarriers * x_strides[2] : x_strides[1];
    int end = bug == TAIL && subcarriers > TILE ? subcarriers / TILE * TILE : subcarriers;
    /* This mistake clears the sums after each tile, and so not before the first. */
    int is_clear = bug == WORKSPACE;

    if (bug == CRASH && batches > 64) /* as a table of 64 pointers would, at its 65th */
        out = NULL;

    for (int b = 0; b < batches; b++)
        for (int l = 0; l < symbols; l++)
            for (int start = 0; start < end; start += TILE) {
                int count = end - start < TILE ? end - start : TILE;
                if (!is_clear)
                    memset(sums, 0, workspace_size());
                is_clear = 0;
                for (int r = 0; r < pilots; r++) {
                    value weight = coefficient[b * c_strides[0] + l * c_strides[1] + r * c_strides[2]];
                    const value *row = x + b * x_strides[0] + r * pitch;
                    for (int s = 0; s < count; s++)
                        sums[s] += weight * row[(start + s) * x_strides[2]];
                }
                /* This mistake stores whole blocks of 32 bytes, as a device's copy engine does. */
                int stored = bug == OUT_OF_BOUNDS ? (count + 3) / 4 * 4 : count;
                value *target = out + ((ptrdiff_t)b * symbols + l) * subcarriers + start;
                memcpy(target, sums, stored * sizeof(value));
            }
}
