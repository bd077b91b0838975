"""Will it fit, and how slow will it be? One step is recorded and planned, and never run."""

import json as json_format
import sys
import warnings
from contextlib import nullcontext, redirect_stdout
from typing import Any

import torch

from wholebatch._cli import models
from wholebatch._cli.plan import budgets, card, steps
from wholebatch._cli.text import first_line
from wholebatch._errors import BadValue, WholebatchError, plain
from wholebatch._tools.planning.cards import card_named
from wholebatch._tools.planning.pretence import AsOnAGpu, Untouched

_REMEDY = (
    "Pass one sample's shape as --input. If the model needs more than one input, pass package.module:factory for a "
    "module that takes one tensor and calls it"
)


def run(
    *, model: str, batch: int, input: Any, device: str, spill: str | None, json: bool, plot: str | None, **more: Any
) -> None:
    models.check(model, device, plot)
    gpu = None if more["gpu"] is None else card_named(more["gpu"])
    if gpu is not None and device != "cpu":
        raise BadValue("--gpu plans for a card that need not be here, and --device for one that is. Pass only one")
    precision = more["precision"] or ("mixed" if gpu else "fp32")
    # What the model prints must not spoil --json, and its warnings are about a run that never happens.
    with redirect_stdout(sys.stderr), warnings.catch_warnings(), Untouched():
        warnings.simplefilter("ignore")
        built = _built(model, device, precision)
        shape = batch, *(input or steps.usual_shape(built))
        try:
            step = steps.step_of(built, shape, torch.bfloat16 if precision == "mixed" else None)
            with AsOnAGpu() if gpu else nullcontext():
                found = (
                    card.answer(step, gpu, spill, precision, more["optimizer"]) if gpu else budgets.answer(step, spill)
                )
        except WholebatchError:
            raise
        except Exception as error:
            cause = f"{model} fails on input of shape {shape}: {first_line(error).rstrip('.')}"
            raise WholebatchError(f"{cause}. {_REMEDY}") from None
    view = card if gpu else budgets
    size, place = "x".join(map(str, shape[1:])), gpu.name if gpu else device
    heading = plain(f"{model}: batch {batch}, input {size}, {precision} precision, on {place}")
    if json:
        setup = {
            "model": model,
            "batch": batch,
            "input": shape[1:],
            "device": gpu.name if gpu else device,
            "spill": spill,
        }
        print(json_format.dumps({**setup, "precision": precision, **found}, indent=2))
    else:
        print(heading, end="\n\n")
        view.show(found)
        if steps.is_a_detector(built):
            print("The input is an image as the backbone sees it. Matching boxes, and pooling regions, are left out.")
    if plot:
        view.draw((figure := models.figure()).subplots(), found)
        figure.suptitle(heading, parse_math=False)
        models.save(figure, plot)


def _built(spec: str, device: str, precision: str) -> torch.nn.Module:
    try:
        model = models.build(spec).to(device)
    except Exception as error:
        cause = error if isinstance(error, WholebatchError) else first_line(error)
        raise WholebatchError(f"cannot build {spec}: {cause}") from None
    return model.bfloat16() if precision == "bf16" else model
