"""What a release stored must open in every later one. Never regenerate the files in stored/."""

from pathlib import Path

import numpy as np
import pytest

import normc as nc
from normc.cli import main
from support import assert_accurate, double, normal, standardized

STORED = Path(__file__).parent / "stored"
PROGRAM = "import numpy as np\ndef größe(höhe):\n    return höhe / np.sqrt(2)\n"
WAYS_TO_SAVE = {
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "byte-order mark": lambda text: "\ufeff" + text,
    "tabs": lambda text: text.replace("    ", "\t").replace("  ", "\t"),
    "blank lines": lambda text: "\n\n" + text.replace("\n", "  \n\n"),
    "no last newline": str.rstrip,
}


def test_ir_text_of_version_1():
    graph = nc.parse((STORED / "version_1.ir").read_text(encoding="utf-8"))
    x, gamma, valid = normal(4, 3), normal(3), np.array([[True], [False], [True], [True]])
    y, peak = nc.compile(graph)(x, gamma, valid, 0.5)
    h = x * valid * [0.5, -1.25, 3]
    assert y.dtype == np.float16
    assert_accurate(y, standardized(double(h), -1, 0.5) * double(gamma))
    assert_accurate(peak, (h.T @ h).max(0) / 3)


def test_layer_state_of_version_1():
    layer = nc.layers.BatchNorm(2)
    with np.load(STORED / "version_1_batch_norm.npz") as state:
        layer.load_state_dict(state)
    expected = [[2, 3], [0.5, -0.5], [0.25, 2.5], [1.0666667, 17.566667], 1]
    for got, values in zip(layer.state_dict().values(), expected, strict=True):
        assert_accurate(got, values)


@pytest.mark.parametrize("way", WAYS_TO_SAVE)
def test_text_files_as_people_save_them(way, tmp_path, capsys):
    def printed(name, text, suffix="", *arguments):
        (tmp_path / name).write_bytes(text.encode())
        assert main(["ir", f"{tmp_path / name}{suffix}", *arguments]) == 0
        return capsys.readouterr().out

    clean = printed("a.py", PROGRAM, ":größe", "höhe=f32[Ñ,2]")
    assert printed("mein größe.py", WAYS_TO_SAVE[way](PROGRAM), ":größe", "höhe=f32[Ñ,2]") == clean
    assert printed("größe.ir", WAYS_TO_SAVE[way](clean)) == clean
    assert f"{nc.parse(WAYS_TO_SAVE[way](clean))}\n" == clean


def test_array_files_as_people_save_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, gamma = normal(5, 4), normal(4)
    np.savez_compressed("in.npz", x=np.asfortranarray(x), gamma=gamma.astype(">f4"))
    np.save("x.npy", np.asfortranarray(x.astype(">f4")))
    for arguments in ["in.npz"], ["x=x.npy", "gamma=in.npz"]:
        assert main(["run", "layer_norm", *arguments, "-o", "y.npy"]) == 0
        np.testing.assert_array_equal(np.load("y.npy"), nc.layer_norm(x, gamma), strict=True)
