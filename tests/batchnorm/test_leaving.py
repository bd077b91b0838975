"""A trained model goes on to export and deployment."""

import pytest
import torch
from timm.layers import BatchNormAct2d

import wholebatch as wb
from support.oracle import close, network, pair

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def trained():
    model, oracle = pair(network().append(BatchNormAct2d(5)), torch.float32, sync="full")
    x = torch.randn(4, 3, 5, 5)
    wb.Exact(model, 2)(x), oracle(x.double())
    with wb.paused(model), wb.masked(model, lambda path, x: None):
        model(x)
    return model.eval(), x, oracle.eval()(x.double())


def test_export_needs_no_revert(trained):
    model, x, expected = trained
    program = torch.export.export(model, (x,))
    assert "wholebatch" not in program.graph_module.code
    close(program.module()(x), expected)


@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx_needs_no_revert(trained, tmp_path, dynamo):
    import onnxruntime

    model, x, expected = trained
    torch.onnx.export(model, (x,), tmp_path / "model.onnx", input_names=["x"], dynamo=dynamo)
    (y,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": x.numpy()})
    close(torch.from_numpy(y), expected)


@pytest.mark.parametrize(
    "tool",
    [
        lambda m: torch.ao.quantization.fuse_modules(m, [["0", "1", "2"], ["3", "4"]]),
        torch.fx.symbolic_trace,
        torch.jit.script,
    ],
)
def test_tools_that_go_by_type_work_after_revert(trained, tool):
    model, x, expected = trained
    close(tool(wb.revert(model))(x), expected)
