# A detector's loss, with the assignment of its targets. Lengths are in cells of the maps.
#
# A box puts a Gaussian of its own shape on its class's heat map, with a peak of 1 in the cell of its middle. The heat
# gets a focal loss. Each cell under a Gaussian, and inside its box, learns the box whose Gaussian is highest there.

cdef struct Target:
    vec left, top, right, bottom, kind  # a class, or -1 for no box, or -2 for one that is ignored
    vec column, row                     # the middle of the peak's cell
    vec across, down                    # the Gaussian is exp(across * dx**2 + down * dy**2)
    vec share                           # about 1 over its sum


cdef inline vec whole_part(vec x) noexcept nogil:
    cdef vec nearest = x + splat(12582912) - splat(12582912)
    return nearest - keep(greater(nearest, x), splat(1))


cdef inline vec giou_loss(const vec* ours, const vec* theirs, vec* slopes) noexcept nogil:
    """1 - GIoU of two boxes, each given by its left, top, right and bottom distance from one point."""
    cdef vec[2] sides, inner, outer
    cdef index axis, side
    for axis in range(2):
        sides[axis] = ours[axis] + ours[axis + 2]
        inner[axis] = at_least(at_most(ours[axis], theirs[axis]) + at_most(ours[axis + 2], theirs[axis + 2]), splat(0))
        outer[axis] = at_least(ours[axis], theirs[axis]) + at_least(ours[axis + 2], theirs[axis + 2])
    cdef vec shared = inner[0] * inner[1], hull = outer[0] * outer[1] + splat(1e-9), more, wider
    cdef vec both = sides[0] * sides[1] + (theirs[0] + theirs[2]) * (theirs[1] + theirs[3]) - shared + splat(1e-9)
    cdef bits is_inside
    for side in range(4):
        axis, is_inside = 1 - side % 2, greater(theirs[side], ours[side])
        more = keep(is_inside & greater(inner[side % 2], splat(0)), inner[axis])
        wider = sides[axis] - more
        slopes[side] = (shared * wider / both - more) / both
        slopes[side] += (both * keep(~is_inside, outer[axis]) / hull - wider) / hull
    return splat(2) - shared / both - both / hull


cdef class BoxLoss(Kernel):
    """`boxes` has `most` rows of left, top, right, bottom and kind, in pixels.

    An item is a row of a bundle's cells, and has its own place in `losses`.
    """

    cdef const vec* heat
    cdef const vec* logs
    cdef const vec* boxes
    cdef vec* dheat
    cdef vec* dlogs
    cdef vec* losses
    cdef const float* scale
    cdef index samples, classes, height, width, most
    cdef float stride, spread, weight, farthest

    def __init__(self, heat, logs, boxes, dheat, dlogs, losses, scale, index samples, shape, index most, float stride,
                 float spread, float weight, float farthest):
        self.classes, self.height, self.width = shape
        self.items, self.samples, self.most = blocks(samples, LANES) * self.height, samples, most
        self.stride, self.spread, self.weight, self.farthest = stride, spread, weight, farthest
        cdef index cells = self.items * self.width
        self.heat, self.dheat = vectors(heat, cells * self.classes), vectors(dheat, cells * self.classes, True)
        self.logs, self.dlogs = vectors(logs, cells * 4), vectors(dlogs, cells * 4, True)
        self.boxes, self.losses = vectors(boxes, blocks(samples, LANES) * most * 5), vectors(losses, self.items)
        self.scale, self.scratch = floats(scale, 1), self.classes * sizeof(vec) + most * sizeof(Target)

    cdef index targets(self, const vec* rows, Target* found) noexcept nogil:
        """Returns how many rows some lane has a box in."""
        cdef index i, count = 0
        cdef vec across, down, step = splat(1 / self.stride)
        cdef Target* t
        for i in range(self.most):
            t = found + count
            t.left, t.top, t.right = rows[5 * i] * step, rows[5 * i + 1] * step, rows[5 * i + 2] * step
            t.bottom, t.kind = rows[5 * i + 3] * step, rows[5 * i + 4]
            t.column = at_most(whole_part((t.left + t.right) * splat(0.5)), splat(self.width - 1)) + splat(0.5)
            t.row = at_most(whole_part((t.top + t.bottom) * splat(0.5)), splat(self.height - 1)) + splat(0.5)
            across = at_least((t.right - t.left) * splat(self.spread), splat(0.4))
            down = at_least((t.bottom - t.top) * splat(self.spread), splat(0.4))
            t.across, t.down = splat(-0.5) / (across * across), splat(-0.5) / (down * down)
            t.share = splat(0.5 / math.M_PI) / (across * down)
            count += lane_sum(keep(~equal(t.kind, splat(-1)), splat(1))) > 0
        return count

    cdef void run(self, index first, index last, void* scratch) noexcept nogil:
        cdef vec* goals = <vec*>scratch
        cdef Target* found = <Target*>(goals + self.classes)
        cdef index item, bundle, column, count = 0
        cdef vec gain
        for item in range(first, last):
            bundle = item // self.height
            if item == first or item % self.height == 0:
                count = self.targets(self.boxes + bundle * self.most * 5, found)
            gain, self.losses[item] = keep(live_lanes(self.samples, bundle), splat(self.scale[0])), splat(0)
            for column in range(self.width):
                self.losses[item] += self.cell(bundle, item % self.height, column, found, count, goals, gain)

    cdef vec cell(self, index bundle, index row, index column, const Target* found, index count, vec* goals,
                  vec gain) noexcept nogil:
        cdef vec x = splat(column + 0.5), y = splat(row + 0.5), one = splat(1), zero = splat(0), faint = splat(0.05)
        cdef vec best = faint, weight = zero, heeded = one, g, loss, logit, p, soft, easy, slope
        cdef vec[4] theirs, ours, slopes
        cdef bits is_inside, owns, is_peak
        cdef const Target* t
        cdef index i, c, cells = self.height * self.width, place = row * self.width + column
        clear(goals, self.classes)
        theirs[0] = theirs[1] = theirs[2] = theirs[3] = one
        for i in range(count):
            t = found + i
            is_inside = between(x, t.left, t.right) & between(y, t.top, t.bottom)
            heeded = keep(~(is_inside & equal(t.kind, splat(-2))), heeded)
            g = t.across * (x - t.column) * (x - t.column) + t.down * (y - t.row) * (y - t.row)
            g = keep(greater(t.kind, splat(-1)) & greater(g, splat(-12)), exp(g))
            if lane_sum(g) > 0:
                for c in range(self.classes):
                    goals[c] = at_least(goals[c], keep(equal(t.kind, splat(c)), g))
                owns = greater(g, best) & (is_inside | equal(g, one))
                best, weight = choose(owns, g, best), choose(owns, g * t.share * splat(self.weight), weight)
                theirs[0], theirs[1] = choose(owns, x - t.left, theirs[0]), choose(owns, y - t.top, theirs[1])
                theirs[2], theirs[3] = choose(owns, t.right - x, theirs[2]), choose(owns, t.bottom - y, theirs[3])
        for i in range(4):
            ours[i] = exp(at_most(self.logs[(bundle * 4 + i) * cells + place], splat(self.farthest)))
        loss = weight * giou_loss(ours, theirs, slopes)
        if self.dlogs:
            for i in range(4):
                self.dlogs[(bundle * 4 + i) * cells + place] = slopes[i] * ours[i] * weight * gain
        for c in range(self.classes):
            # The loss at a peak is that of any other cell with the opposite logit.
            is_peak, i = equal(goals[c], one), (bundle * self.classes + c) * cells + place
            logit, easy = choose(is_peak, -self.heat[i], self.heat[i]), (one - goals[c]) * (one - goals[c])
            p, soft, easy = sigmoid(logit), softplus(logit), choose(is_peak, one, easy * easy * heeded)
            loss += easy * p * p * soft
            if self.dheat:
                slope = easy * p * p * (splat(2) * (one - p) * soft + p) * gain
                self.dheat[i] = choose(is_peak, -slope, slope)
        return loss
