"""A run as one file: a model file with more entries. See docs/formats.md."""

from pathlib import Path
from typing import Any

import jax

from jaxnets._errors import InputError
from jaxnets._model_file import check_format, reading, write
from jaxnets._trees import name_of
from jaxnets.layers._registry import describe
from jaxnets.training._plan import Plan
from jaxnets.training._run import Best, Run
from jaxnets.training._scores import Tally
from jaxnets.training._settings import differences
from jaxnets.training._step import Training

FORMAT_VERSION = 1
_MOST_DIFFERENCES = 6
_AS_THEY_ARE = "step", "history", "timings", "rooms", "stale"


def save(path: Path, run: Run, plan: Plan, settings: dict[str, Any]) -> None:
    try:
        model = describe(plan.model)
    except (InputError, TypeError):  # resuming needs none, since it is given the model
        model = None
    params, state, optimizer, count = run.training
    trees = {
        "params": params,
        "state": state,
        "optimizer": {name_of(keys): leaf for keys, leaf in jax.tree.leaves_with_path(optimizer)},
        "count": count,
        "best": run.best and run.best._asdict(),
    }
    progress = {name: getattr(run, name) for name in _AS_THEY_ARE} | {"tally": run.tally.rows()}
    training = {"format": FORMAT_VERSION, "settings": settings, **progress}
    write(path, model, trees, metadata={"step": run.step}, training=training)


def load(path: Path, plan: Plan, settings: dict[str, Any]) -> Run:
    with reading(path) as (header, tree):
        if "training" not in header:
            raise InputError("it is a model file, not a checkpoint of training")
        saved = header["training"]
        check_format(saved["format"], FORMAT_VERSION)
        _refuse(list(differences(saved["settings"], settings)))
        params, arrays, best = tree("params"), tree("optimizer"), tree("best")
        wanted, structure = jax.tree.flatten_with_path(jax.eval_shape(plan.optimizer.init, params))
        names = [name_of(keys) for keys, _ in wanted]
        _refuse(
            [f"optimizer.{name} is in only one of them" for name in sorted(arrays.keys() ^ names)]
        )
        optimizer = jax.tree.unflatten(structure, [arrays[name] for name in names])
        return Run(
            Training(params, tree("state"), optimizer, tree("count")),
            tally=Tally(saved["tally"]),
            best=best and Best(**best),
            **{name: saved[name] for name in _AS_THEY_ARE},
        )


def _refuse(found: list[str]) -> None:
    if found:
        more = len(found) - _MOST_DIFFERENCES
        shown = "; ".join(found[:_MOST_DIFFERENCES]) + (f"; and {more} more" if more > 0 else "")
        raise InputError(
            f"it is of another run ({shown}). Resume with the same settings and data, or train in "
            "another folder"
        )
