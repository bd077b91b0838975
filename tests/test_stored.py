"""What users stored with a release must open in every later one. Never regenerate a file in stored/: add one."""

import io
import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import wholebatch as wb
from support.oracle import updates
from wholebatch import compat

STORED = Path(__file__).parent / "stored"


def test_a_model_pickled_in_format_1():
    stored = torch.load(STORED / "model-1.pt", weights_only=False)
    model, x = stored["model"], stored["input"]
    torch.testing.assert_close(model.eval()(x), stored["output"])
    assert (type(model[0]), model[0].sync, model[0].group) == (wb.BatchNorm2d, "running", 2)
    assert isinstance(model[1], torch.nn.SyncBatchNorm)
    assert isinstance(model[2], compat.DeferredBatchNorm)
    assert (model[2].chunks, model[3].chunks) == (2, 3)
    assert updates(model) == [3, 3, 1, 1, 3, 3, 3, 3]
    with wb.accumulate(model.train()):
        model(x), model(x)
    assert updates(model) == [4, 4, 2, 2, 4, 4, 4, 5]  # the last was skipped


def test_an_exact_pickled_in_format_1():
    stored = torch.load(STORED / "exact-1.pt", weights_only=False)
    torch.testing.assert_close(stored["model"](stored["input"]), stored["output"])
    assert (stored["model"].microbatch, updates(stored["model"])) == (1, [2])


def test_a_state_dict_loads_into_stock_and_converted_models():
    state = torch.load(STORED / "state-1.pt")
    for layer in (torch.nn.BatchNorm2d(2), wb.BatchNorm2d(2)):
        layer.load_state_dict(state)
        assert torch.equal(layer.running_var, state["running_var"])


def test_a_later_format_is_refused():
    tracker = wb.BatchNorm1d(2)._wholebatch
    with pytest.raises(wb.WholebatchError, match="upgrade"):
        tracker.__setstate__({"format": 99})


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", sorted(path.name for path in STORED.glob("forms-*.pt")))
def test_every_form_of_model_trains_on_as_it_did(name):
    """`Exact`, timm's subclasses and each `compat` form, with what two more steps gave when they were stored."""
    pytest.importorskip("timm")
    stored = torch.load(STORED / name)
    forms = torch.load(io.BytesIO(stored["pickled"].numpy().tobytes()), weights_only=False)
    assert len(forms) == 12
    for form, model in forms.items():
        for _ in range(2):
            y = model(stored["input"])
            y.sin().sum().backward()
        torch.testing.assert_close((y, model.state_dict()), (stored["outputs"][form], stored["states"][form]))


def test_a_new_pickle_names_only_public_names_and_the_module_of_aliases():
    pytest.importorskip("timm")
    forms = torch.load(io.BytesIO(torch.load(STORED / "forms-1.pt")["pickled"].numpy().tobytes()), weights_only=False)
    steps = pickletools.genops(pickle.dumps(forms, 2))
    modules = {name.split()[0] for step, name, _ in steps if step.name == "GLOBAL" and name.startswith("wholebatch")}
    assert modules == {"wholebatch", "wholebatch.compat", "wholebatch._stored"}


def test_format_1_opens_before_wholebatch_is_imported():
    program = "import pickle; pickle.loads(b'cwholebatch._core.tracker\\nTracker\\n.')()"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_an_exact_that_was_pickled_with_shared_opens():
    wrapper = wb.Exact(torch.nn.Linear(2, 2), 1)
    vars(wrapper)["shared"] = ("input",)
    assert not hasattr(pickle.loads(pickle.dumps(wrapper)), "shared")
