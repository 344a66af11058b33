"""The second stage: predictions for held-out rows, made without their outcomes."""

import json
import os
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from heldout import __version__, netcdf
from heldout.errors import DataError
from heldout.model.mechanism import Mechanisms
from heldout.model.posterior import Posterior
from heldout.scoring.ladder import DEFAULT_BUDGET
from heldout.stages.fitting import Fit, bind
from heldout.stages.frozen import Frozen
from heldout.stages.predictions import predict_part
from heldout.study import Study

if TYPE_CHECKING:
    from heldout.stages.assessment import Assessment

_LIBRARIES = ("pymc", "pytensor", "nutpie", "arviz", "numpy", "scipy", "pandas", "xarray")


def versions() -> dict[str, str]:
    return {"heldout": __version__} | {name: version(name) for name in _LIBRARIES}


@dataclass(frozen=True, repr=False)
class Forecast:
    """Each mechanism's posterior predictive on each holdout."""

    fit: Fit
    parts: dict[tuple[str, str], xr.Dataset]
    """By mechanism and holdout: summaries for each ``row``, and draws along ``sample``."""
    fitted: dict[str, xr.Dataset]
    """By mechanism: the same summaries for calibration rows. These validate nothing."""
    versions: dict[str, str]

    @classmethod
    def of(cls, fit: Fit) -> "Forecast":
        if not fit.frozen:
            raise DataError(
                "This fit was loaded from a file, which holds none of your code.\n"
                "Use the forecast that was saved with it, or call heldout.fit again."
            )
        frozen = fit.frozen.items()
        parts = {(n, h): predict_part(f, h) for n, f in frozen for h in fit.study.held_out}
        return cls(fit, parts, {n: predict_part(f, None) for n, f in frozen}, versions())

    @property
    def study(self) -> Study:
        return self.fit.study

    @property
    def points(self) -> pd.DataFrame:
        """One row per mechanism and held-out row, with the 95% predictive interval."""
        study, frames = self.study, []
        for (name, holdout), part in self.parts.items():
            rows, band = part["row"].values, part["band"].values
            columns = {"mechanism": name, "holdout": holdout, "row": rows}
            columns["unit"] = np.asarray(study.design[study.unit].iloc[rows])
            columns["observable"] = study.observables[rows]
            columns |= {key: part[key].values for key in ("predicted", "scale", "mean", "sd")}
            columns |= {"lower": band[0], "upper": band[-1], "failed": part["failed"].values}
            frames.append(pd.DataFrame(columns))
        return pd.concat(frames, ignore_index=True)

    def score(
        self,
        data: Any = None,
        mechanisms: Mechanisms | None = None,
        *,
        budget: int = DEFAULT_BUDGET,
        executor: Any = None,
        progress: bool | None = None,
    ) -> "Assessment":
        """Read the held-out outcomes and score them.

        Parameters
        ----------
        data
            A path, DataFrame or Study with the outcomes, if the forecast's own table lacks them.
        mechanisms
            Needed after `heldout.load`, and must be the ones that made the forecast.
        budget
            Model evaluations for each unit whose plain average is unreliable, and for its rows.
        """
        from heldout.stages.assessment import Assessment

        if not isinstance(budget, int | float) or not budget >= 0:
            raise DataError(f"budget is {budget!r}.\nGive a number of evaluations, 0 or more.")
        study = self.study if data is None else self.study.unblinded(data)
        require_outcomes(study)
        frozen = self.fit.frozen
        if mechanisms is not None:
            frozen = self._rebind(data if isinstance(data, Study) else None, mechanisms)
        if not frozen:
            raise DataError(
                "A saved forecast holds none of your code, and scoring needs it.\n"
                "Pass the same functions again: score(data, mechanisms={...})."
            )
        forecast = replace(self, fit=replace(self.fit, study=study, frozen=frozen))
        looks = {holdout: {"status": "unrecorded"} for holdout in study.held_out}
        return Assessment.of(forecast, looks, int(min(budget, 1e15)), executor, progress)

    def _rebind(self, original: Study | None, mechanisms: Mechanisms) -> dict[str, Frozen]:
        fit = self.fit
        study = self.study.blinded()
        if original is not None:  # it still has any noise prior that could not be stored
            study.noise = original.noise
        bound = bind(study, mechanisms)
        if set(bound) != set(fit.posteriors):
            raise DataError(
                f"The forecast was made by {list(fit.posteriors)}, not {list(bound)}.\n"
                "Pass all of those mechanisms, under the same names."
            )
        frozen = {name: Frozen(bound[name], p, fit.seed) for name, p in fit.posteriors.items()}
        for name in frozen:
            if bound[name].forecast_fingerprint == fit.mechanisms[name]["fingerprint"]:
                continue
            # Another release may build another graph for the same model, so ask for the numbers.
            upgraded = self.versions != versions()
            if not (upgraded and bound[name].answers(fit.mechanisms[name]["witness"])):
                raise DataError(
                    f'Mechanism "{name}" is not the one that made this forecast: its equations, '
                    "priors, noise or constants differ.\n"
                    "Pass it as it was when the forecast was saved, or fit and forecast again."
                )
        return frozen

    def to_tree(self, blind: bool) -> xr.DataTree:
        fit, safe = self.fit, netcdf.safe_name
        nodes: dict[str, Any] = {"study": self.study.to_tree(blind)}
        for name, posterior in fit.posteriors.items():
            nodes[f"mechanisms/{safe(name)}"] = posterior.to_tree()
            nodes[f"calibration/{safe(name)}"] = self.fitted[name]
        for (name, holdout), part in self.parts.items():
            nodes[f"holdouts/{safe(holdout)}/{safe(name)}/forecast"] = part
        tree = xr.DataTree.from_dict(nodes)
        tree.attrs = {
            "seed": str(fit.seed),
            "mechanisms": json.dumps(fit.mechanisms),
            "versions": json.dumps(self.versions),
        }
        return tree

    @classmethod
    def from_tree(cls, tree: xr.DataTree) -> "Forecast":
        safe, names = netcdf.safe_name, json.loads(tree.attrs["mechanisms"])
        study = Study.from_tree(tree["study"])
        posteriors = {n: Posterior.from_tree(tree[f"mechanisms/{safe(n)}"]) for n in names}
        parts = {
            (n, h): tree[f"holdouts/{safe(h)}/{safe(n)}/forecast"].to_dataset()
            for n in names
            for h in study.held_out
        }
        fitted = {n: tree[f"calibration/{safe(n)}"].to_dataset() for n in names}
        fit = Fit(study, posteriors, names, int(tree.attrs["seed"]))
        return cls(fit, parts, fitted, json.loads(tree.attrs["versions"]))

    @property
    def data(self) -> xr.DataTree:
        """Everything that `save` writes. It has no held-out outcome."""
        return self.to_tree(blind=True)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one netCDF file, to be scored when the experiment is done."""
        netcdf.write(self.data, path, "forecast")

    def __repr__(self) -> str:
        rows = {name: int(mask.sum()) for name, mask in self.study.held_out.items()}
        return f"Forecast by {list(self.fit.posteriors)}; rows in each holdout: {rows}"


def require_outcomes(study: Study) -> None:
    if all(np.isnan(study.y[mask]).all() for mask in study.held_out.values()):
        raise DataError(
            "No held-out row has an outcome, so there is nothing to score yet.\n"
            "Save heldout.fit(...).predict() now, and when the outcomes are in, call "
            "heldout.load(path).score(data, mechanisms=...)."
        )
