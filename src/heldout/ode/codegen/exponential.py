"""Blocks for linear models, ``y' = A y + b``, whose exact step is ``y <- E y + P b``.

``E = exp(A h)`` and ``P`` is its integral over the step. The runtime keeps both for h, 2h, 4h, ...
one level after another, and builds any interval from its binary digits.
"""

from heldout.ode import layout
from heldout.ode.codegen.assignments import Assignments
from heldout.ode.codegen.equations import Equations
from heldout.ode.codegen.expressions import PARAMETER, SETTING, STILL

# Past this many products in a matrix square, Rosenbrock steps are as cheap and compile faster.
_LARGEST_SQUARE = 1000
_MOST_STATES = 30


def add_exponential(model: Equations) -> int:
    """Add the blocks if they pay. Gives the number of slots in a level, or else 0."""
    if not 0 < model.n <= _MOST_STATES or not model.linear:
        return 0
    g, n, a = model.graph, model.n, model.jacobian
    sources = [{i} for i in range(n)]
    for _ in range(n):
        sources = [sources[i].union(*(sources[k] for k in a[i])) for i in range(n)]
    if sum(len(sources[k]) for row in sources for k in row) > _LARGEST_SQUARE:
        return 0

    b = g.replace(model.rhs, dict.fromkeys(model.y, g.zero))
    cells = [(i, j) for i in range(n) for j in sorted(sources[i])]
    fed = [(i, j) for i, j in cells if b[j] != g.zero]
    size = len(cells) + len(fed)
    first = model.reserve(size * layout.LEVELS)
    e = {cell: g.load(slot, PARAMETER) for slot, cell in enumerate(cells, first)}
    p = {cell: g.load(slot, PARAMETER) for slot, cell in enumerate(fed, first + len(cells))}
    h = g.load(layout.STEP, SETTING)

    def times(row: dict[int, int], matrix: dict[tuple[int, int], int], j: int) -> int:
        return g.add(*(g.mul(x, matrix[k, j]) for k, x in row.items() if (k, j) in matrix))

    def block(slot: int, nodes: list[int]) -> Assignments:
        return Assignments(list(enumerate(nodes, slot)), relative=first)

    rows = [{k: e[i, k] for k in sorted(sources[i])} for i in range(n)]
    identity = [g.const(i == j) for i, j in cells]
    # One turn of Horner's rule for the Taylor series, with h / k in the step's slot.
    term = [g.add(g.const(i == j), g.mul(h, times(a[i], e, j))) for i, j in cells]
    square = [times(rows[i], e, j) for i, j in cells]
    square += [g.add(p[i, j], times(rows[i], p, j)) for i, j in fed]
    moved = [
        g.add(
            *(g.mul(x, model.y[k]) for k, x in rows[i].items()),
            *(g.mul(x, b[k]) for (row, k), x in p.items() if row == i),
        )
        for i in range(n)
    ]
    start = [g.load(model.held + i, STILL) for i in range(n)]
    # An integral's row only scales the others' series, however large it is.
    own = a[: n - model.n_integrals]
    model.fill_norm(g.add(*(g.apply("fabs", x) for x in row.values())) for row in own)

    blocks = model.blocks
    blocks[layout.IDENTITY] = block(first, identity)
    blocks[layout.MATRIX_TERM] = block(first, [*term, *(g.mul(h, e[cell]) for cell in fed)])
    blocks[layout.SQUARE] = block(first + size, square)
    blocks[layout.PROPAGATE] = block(model.states, moved)
    blocks[layout.VECTOR_TERM] = block(
        model.states, [g.add(y, g.mul(h, f)) for y, f in zip(start, model.rhs, strict=True)]
    )
    return size
