# The product in pairs of bfloat16, on Intel's matrix unit.
#
# The depth goes in stretches of AMX_DEPTH. The last one starts early, with zeros in `a` for the steps that it repeats.

cdef extern from "amx.h" nogil:
    enum:
        AMX_ROWS
        AMX_DEPTH
    bint amx_is_granted()
    void amx_begin()
    void amx_end()
    void amx_clear(vec[AMX_ROWS][2] sums)
    void amx_add_product(vec[AMX_ROWS][2] sums, const vec* a, const vec* left, const vec* right)
    void amx_store(vec[AMX_ROWS][2] sums)


cdef inline index stretch_start(index k, index depth) noexcept nogil:
    return min(k * AMX_DEPTH, depth - AMX_DEPTH)


cdef inline void amx_tile(const vec* a, Matrix b, Matrix c, index rows, index left, index depth,
                          Finish ending) noexcept nogil:
    """The first two of the columns that are `left`, or the only one."""
    cdef vec[AMX_ROWS][2] sums
    cdef vec* row
    cdef vec total
    cdef index i, j, k, columns = min(left, 2)
    amx_clear(sums)
    for k in range(blocks(depth, AMX_DEPTH)):
        row = at(b.data, b.rows[stretch_start(k, depth)])
        amx_add_product(sums, a + k * AMX_ROWS, at(row, b.columns[0]), at(row, b.columns[columns - 1]))
    for i in range(rows):
        for j in range(2, min(left, 4)):
            prefetch(at(c.data, c.rows[i] + c.columns[j]))
    amx_store(sums)
    for i in range(rows):
        row = at(c.data, c.rows[i])
        for j in range(columns):
            total = sums[i][j] + splat(ending.bias[i] if ending.bias else 0)
            if ending.add:
                total += at(row, c.columns[j])[0]
            at(row, c.columns[j])[0] = at_least(total, splat(ending.floor))


cdef void amx_strips(Scalars a, Matrix b, Matrix c, index rows, index columns, index depth,
                     Finish ending) noexcept nogil:
    """As `strips`, for `b` in panels and a `depth` of at least AMX_DEPTH."""
    cdef vec[DEPTH / AMX_DEPTH][AMX_ROWS] weights
    cdef index height, i, j, k, last = blocks(depth, AMX_DEPTH) - 1
    amx_begin()
    while rows:
        height = min(rows, <index>AMX_ROWS)
        for i in range(height):
            for k in range(last + 1):
                weights[k][i] = load(a.data + i * a.row + stretch_start(k, depth))
            if depth % AMX_DEPTH:
                memset(&weights[last][i], 0, (AMX_DEPTH - depth % AMX_DEPTH) * sizeof(float))
        for j in range(0, columns, 2):
            amx_tile(weights[0], corner(b, 0, j), corner(c, 0, j), height, columns - j, depth, ending)
        rows -= height
        a.data += height * a.row
        c.rows += height
        if ending.bias:
            ending.bias += height
    amx_end()
