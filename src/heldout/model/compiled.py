"""A log posterior compiled by nutpie, for a model that a tape cannot hold or runs slowly."""

from functools import partial
from typing import Any

import pymc as pm
import pytensor
from pytensor.graph.rewriting.basic import node_rewriter
from pytensor.tensor.rewriting.basic import register_canonicalize, register_specialize

from heldout.compiling import off_main_thread
from heldout.interrupts import check
from heldout.model.batched import GRAPH_LOCK, without_c_compiler
from heldout.model.graph import Graph
from heldout.model.likelihood import log_likelihood


def compile_posterior(graph: Graph) -> Any:
    """The nutpie model. It changes ``graph``, which must be a build of its own."""
    # Only the position is stored; named values are computed from it afterwards.
    graph.model.deterministics.clear()
    # nutpie would label a trace with the user's names, which xarray may refuse.
    graph.model.named_vars_to_dims.clear()
    graph.model.coords.clear()
    with GRAPH_LOCK, graph.model:
        pm.Potential("heldout_likelihood", log_likelihood(graph))
    return off_main_thread(partial(_compile, graph.model))


def _compile(model: pm.Model) -> Any:
    import nutpie

    # With fast-math, freshly compiled and cached code round differently, and the same seed then
    # gives other draws on a second run.
    with without_c_compiler(), pytensor.config.change_flags(numba__fastmath=False):
        check()
        return nutpie.compile_pymc_model(model, var_names=[])


@register_canonicalize
@register_specialize
@node_rewriter(None)
def heldout_check_for_interrupt(*_: Any) -> None:
    """Rewrite nothing. PyTensor has no other hook in the seconds that it spends on a graph."""
    check()
