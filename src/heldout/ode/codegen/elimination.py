"""Sparse LU of ``shift * I - J``, pivoting on the diagonal in an order fixed in advance.

Small systems get straight-line code. Large ones get loops over index tables, as the code for
every product would take minutes to compile and would not fit the instruction cache. A solve has
far fewer products than a factorisation, and so is written out for larger systems.
"""

from collections.abc import Callable, Iterable, Sequence

from heldout.ode import layout
from heldout.ode.codegen.ir import ONE, SCALAR, ZERO, Function, literal

LARGEST_UNROLLED = 5000  # products in a factorisation
LARGEST_UNROLLED_SOLVE = 10_000  # entries in the factors; tangents take loops all the same

# A compartmental model's pivots are all at least `shift`. One far below it, or lost in the
# rounding of its own diagonal, is unstable. A shorter step always mends that.
_LEAST_OF_SHIFT, _LEAST_OF_DIAGONAL = 1e-6, 1e-14


class Elimination:
    """The factors are stored by rows in pivot order: L, the pivot's inverse, then unit U."""

    def __init__(self, pattern: Sequence[Iterable[int]]) -> None:
        n = len(pattern)
        rows = [set(row) - {i} for i, row in enumerate(pattern)]
        columns: list[set[int]] = [set() for _ in range(n)]
        for i, row in enumerate(rows):
            for j in row:
                columns[j].add(i)
        self.order: list[int] = []
        self.lower: list[list[int]] = [[] for _ in range(n)]
        left, products = set(range(n)), 0
        while left:
            cost, p = min((len(rows[i]) * len(columns[i]), i) for i in left)  # Markowitz
            products += cost
            left.remove(p)
            self.order.append(p)
            for i in columns[p]:
                self.lower[i].append(p)
                rows[i] = (rows[i] | rows[p]) - {i, p}
            for j in rows[p]:
                columns[j] = (columns[j] | columns[p]) - {j, p}
        rank = {p: k for k, p in enumerate(self.order)}
        self.upper = [sorted(row, key=rank.__getitem__, reverse=True) for row in rows]
        cells = [(i, j) for i in self.order for j in (*self.lower[i], i, *self.upper[i])]
        self.place = {cell: k for k, cell in enumerate(cells)}
        self.looped = products > LARGEST_UNROLLED

    def factor(
        self, code: Function, jacobian: Callable[[int, int], str], shift: str, lu: str, row: str
    ) -> None:
        """Fill `lu` and report on the pivots. `row` is room for one dense row."""
        sign, quality = code.variable(ONE), code.variable(literal(layout.SOUND))
        least = code.op("mul", shift, literal(_LEAST_OF_SHIFT))

        def invert(pivot: str, diagonal: str) -> str:
            noise = code.op("mul", code.math("fabs", diagonal), literal(_LEAST_OF_DIAGONAL))
            size, bound = code.math("fabs", pivot), code.op("add", least, noise)
            verdict = literal(layout.UNSTABLE), code.load(quality, 0)
            code.store(code.choose("olt", size, bound, *verdict), quality, 0)
            flip = code.choose("olt", pivot, ZERO, literal(-1), ONE)
            code.store(code.op("mul", code.load(sign, 0), flip), sign, 0)
            return code.op("div", ONE, pivot)

        def entry(i: int, j: int) -> str:
            return code.op("sub", shift if i == j else ZERO, jacobian(i, j))

        if self.looped:
            self._factor_in_loops(code, jacobian, shift, invert, lu, row)
        else:
            upper: dict[tuple[int, int], str] = {}
            for i in self.order:
                cells = {j: entry(i, j) for j in (*self.lower[i], i, *self.upper[i])}
                diagonal = cells[i]
                for p in self.lower[i]:
                    for j in self.upper[p]:
                        cells[j] = code.signed("sub", cells[j], cells[p], upper[p, j])
                inverse = invert(cells[i], diagonal)
                for j, value in cells.items():
                    scaled = inverse if j == i else code.op("mul", value, inverse)
                    upper[i, j] = scaled
                    code.store(scaled, lu, self.place[i, j])
        # A negative determinant means a mode that grows faster than this step can follow.
        growing = code.choose("olt", code.load(sign, 0), ZERO, literal(layout.GROWING), ZERO)
        verdict = code.load(quality, 0)
        code.store(code.choose("ogt", verdict, ZERO, verdict, growing), "%V", layout.PIVOTS)

    def solve(
        self,
        code: Function,
        right: Callable[[int], str],
        lu: str,
        result: str,
        kind: str,
        transposed: bool = False,
    ) -> None:
        """Solve for the right-hand side whose entries `right` writes, into `result`."""
        if self.looped and (kind != SCALAR or len(self.place) > LARGEST_UNROLLED_SOLVE):
            for i in range(len(self.order)):
                code.store(right(i), result, i, kind)
            self._solve_in_loops(code, lu, result, kind, transposed)
            return
        x: dict[int, str] = {}
        lower, upper = self.lower, self.upper
        if transposed:
            lower, upper = _by_column(upper, self.order), _by_column(lower, self.order[::-1])

        def scale(i: int, value: str) -> str:
            return code.plus(None, code.load(lu, self.place[i, i]), value, kind)

        def eliminate(i: int, value: str, others: list[int]) -> str:
            for j in others:
                factor = code.load(lu, self.place[(j, i) if transposed else (i, j)])
                value = code.signed("sub", value, factor, x[j], kind)
            return value

        for i in self.order:
            x[i] = eliminate(i, right(i) if transposed else scale(i, right(i)), lower[i])
        for i in reversed(self.order):
            x[i] = eliminate(i, x[i], upper[i])
            code.store(scale(i, x[i]) if transposed else x[i], result, i, kind)

    def _tables(self, code: Function) -> tuple[str, str, str, str]:
        """Each stored cell's column, and by state where its row starts, pivots and ends."""
        n, table = len(self.order), code.module.table
        pivots = [self.place[i, i] for i in range(n)]
        return (
            table("columns", [j for _, j in self.place]),
            table("starts", [pivots[i] - len(self.lower[i]) for i in range(n)]),
            table("pivots", pivots),
            table("ends", [pivots[i] + len(self.upper[i]) + 1 for i in range(n)]),
        )

    def _factor_in_loops(
        self,
        code: Function,
        jacobian: Callable[[int, int], str],
        shift: str,
        invert: Callable[[str, str], str],
        lu: str,
        row: str,
    ) -> None:
        columns, starts, pivots, ends = self._tables(code)
        with code.loop(0, len(self.place)) as k:
            code.store(ZERO, lu, k)
        for (i, j), place in self.place.items():
            if (value := jacobian(i, j)) != ZERO:
                code.store(code.emit(f"fneg double {value}"), lu, place)
        with code.loop(0, len(self.order)) as rank:
            state = code.lookup(code.module.table("order", self.order), rank)
            start, pivot, end = (code.lookup(table, state) for table in (starts, pivots, ends))
            diagonal = code.op("add", code.load(lu, pivot), shift)
            code.store(diagonal, lu, pivot)
            with code.loop(start, end) as k:
                code.store(code.load(lu, k), row, code.lookup(columns, k))
            with code.loop(start, pivot) as k:
                p = code.lookup(columns, k)
                multiplier = code.load(row, p)
                first = code.emit(f"add i64 {code.lookup(pivots, p)}, 1")
                with code.loop(first, code.lookup(ends, p)) as m:
                    column = code.lookup(columns, m)
                    left = code.signed("sub", code.load(row, column), multiplier, code.load(lu, m))
                    code.store(left, row, column)
            inverse = invert(code.load(row, state), diagonal)
            with code.loop(start, end) as k:
                code.store(code.op("mul", code.load(row, code.lookup(columns, k)), inverse), lu, k)
            code.store(inverse, lu, pivot)

    def _solve_in_loops(self, code: Function, lu: str, x: str, kind: str, transposed: bool) -> None:
        """One flat list of updates, column by column, so that none waits for the one before."""
        n = len(self.order)

        def scale() -> None:
            with code.loop(0, n) as i:
                inverse = code.load(lu, code.lookup(self._tables(code)[2], i))
                code.store(code.plus(None, inverse, code.load(x, i, kind), kind), x, i, kind)

        rank = {p: k for k, p in enumerate(self.order)}
        cells = {(j, i) if transposed else (i, j): place for (i, j), place in self.place.items()}
        updates = sorted(
            (rank[j] if rank[j] < rank[i] else 2 * n - rank[j], i, j, place)
            for (i, j), place in cells.items()
            if i != j
        )
        name = "transposed" if transposed else "updates"
        tables = [code.module.table(f"{name}{c}", [u[c] for u in updates]) for c in (1, 2, 3)]
        if not transposed:
            scale()
        with code.loop(0, len(updates)) as k:
            target, source, place = (code.lookup(table, k) for table in tables)
            factor, known = code.load(lu, place), code.load(x, source, kind)
            left = code.signed("sub", code.load(x, target, kind), factor, known, kind)
            code.store(left, x, target, kind)
        if transposed:
            scale()


def _by_column(rows: list[list[int]], order: list[int]) -> list[list[int]]:
    columns: list[list[int]] = [[] for _ in rows]
    for i in order:
        for j in rows[i]:
            columns[j].append(i)
    return columns
