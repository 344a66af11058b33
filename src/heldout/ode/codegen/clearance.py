"""A block that rules out any switch within a step, which spares most steps the search for one."""

from heldout.ode import layout
from heldout.ode.codegen.equations import Equations
from heldout.ode.codegen.expressions import MOVING, SETTING
from heldout.ode.codegen.intervals import Intervals


def add_clearance(model: Equations) -> None:
    """The result is 1 if no switch can change while each state keeps within its bounds.

    The lower bounds are in the held slots, the upper in the slopes', and the step's last time in
    the result's. Bounds leave out where a formula is undefined, so the step's end is tested too.
    """
    if model.scheduled:
        return
    g = model.graph
    ranges = {model.time: (model.time, g.load(layout.RESULT, SETTING))}
    ends = {model.time: ranges[model.time][1]}
    for i, y in enumerate(model.y):
        if g.kinds[y] & MOVING:
            ranges[y] = g.load(model.held + i, SETTING), g.load(model.slopes + i, SETTING)
            ends[y] = g.load(model.proposal + i, SETTING)
    bound, tests = Intervals(g, ranges), []
    switches = [node for _, node in model.blocks[layout.OBSERVE_SWITCHES].assignments]
    for j, (switch, last) in enumerate(zip(switches, g.replace(switches, ends), strict=True)):
        mode, op = g.load(model.switches + j, SETTING), g.ops[switch]
        tests.append(g.equal(last, mode))
        if op in ("lt", "le"):  # written so that a bound that is NaN rules nothing out
            a, b = map(bound, g.args[switch])
            never = g.apply("le" if op == "lt" else "lt", b.high, a.low)
            tests.append(g.select(mode, g.apply(op, a.high, b.low), never))
        else:
            tests += [g.equal(end, mode) for end in bound(switch)[:2]]
    model.fill(layout.CLEARANCE, layout.RESULT, [g.mul(*tests)], differentiated=False)
