import itertools
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import normc as nc
from normc.cli import main, streaming
from normc.files import replacing
from support import normal

TYPES = "x=f32[N,8] gamma=f32[8]"
X = normal(4, 8)


@pytest.fixture
def normc(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    np.save("x.npy", X)
    np.savez("data.npz", x=X, gamma=X[0])
    np.save("objects.npy", np.array([{}]), allow_pickle=True)
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-9])
    Path("cut.npz").write_bytes(Path("data.npz").read_bytes()[:-9])
    Path("loop.npy").symlink_to("loop.npy")
    with open("vast.npy", "wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (2**70,)}
        np.lib.format.write_array_header_1_0(file, header)
    for name, offset, value in ("encrypted", 8, 1), ("deflate64", 10, 9):
        archive = bytearray(Path("data.npz").read_bytes())
        archive[archive.index(b"PK\1\2") + offset] = value  # in the first member's entry
        Path(f"{name}.npz").write_bytes(archive)
    Path("mine.py").write_text(
        "def pair(x):\n    h = x + 1\n    return h, h * h\ndef bad(x):\n    return y\n"
    )
    Path("broken.py").write_text("def rms_norm(x:\n")
    Path("quits.py").write_text("import sys\nsys.exit()\n")
    Path("bad.ir").write_text("normc 1\ngraph f(x: f33[2])")

    def run(command, status=0):
        assert main(command.split()) == status
        return "".join(capsys.readouterr())

    return run


def test_help_through_python_m():
    for command in [], ["emit"]:
        text = subprocess.check_output(
            [sys.executable, "-m", "normc", *command, "--help"], text=True
        )
        assert text.startswith("usage: normc")


def test_list(normc):
    assert "group_norm(x, groups, gamma=None" in normc("list")


def test_ir(normc):
    assert nc.parse(normc(f"ir layer_norm {TYPES} eps=1e-6")).input_names == ("x", "gamma")
    assert "standardize" in normc(f"ir layer_norm --optimized {TYPES}")
    assert "pass in blocks of [i0]" in normc(f"ir layer_norm {TYPES} --schedule")
    assert normc(f"ir layer_norm {TYPES} --dot").startswith("digraph")


def test_emit_from_ir_text(normc, target):
    normc(f"ir rms_norm {TYPES} -o rms.ir")
    normc(f"emit rms.ir -o rms.py --target {target}")
    assert Path("rms.py").read_text() == normc(f"emit rms_norm {TYPES} --target {target}")


def test_check_and_bench(normc):
    assert "agrees" in normc(f"check layer_norm {TYPES}")
    assert "on 1 case" in normc("check layer_norm data.npz")
    assert "x[7, 8]" in normc(f"bench layer_norm {TYPES} --size N=7")


def test_check_an_edited_file(normc):
    normc(f"emit layer_norm {TYPES} --vjp -o ln.py")
    assert "agrees" in normc(f"check layer_norm {TYPES} --vjp --file ln.py")
    normc(f"emit layer_norm {TYPES} eps=1e-3 -o ln.py")
    assert "DISAGREES" in normc(f"check layer_norm {TYPES} --file ln.py", status=1)
    assert "on 1 case" in normc("check layer_norm data.npz eps=1e-3 --file ln.py")


def test_run(normc):
    normc("run layer_norm x=x.npy gamma=data.npz eps=0.5 -o y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), nc.layer_norm(X, X[0], eps=0.5))
    normc("run mine.py:pair x=data.npz:x -o both.npz")
    with np.load("both.npz") as both:
        np.testing.assert_allclose([both["h"], both["y"]], [X + 1, (X + 1) ** 2])
    normc("run rms_norm x=x.npy -o x.npy")
    np.testing.assert_array_equal(np.load("x.npy"), nc.rms_norm(X))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("ir nonesuch", "one of rms_norm"),
        ("ir layer_norm", "missing a required argument: 'x'"),
        ("ir layer_norm x=f32[N,", "column 7"),
        ("ir layer_norm x=f32[N,8] gamma=f32[9]", "gamma must have shape [8]"),
        ("ir layer_norm x=f32[8] x=f32[8]", "x is given twice"),
        ("ir layer_norm x=f32[8] eps=tiny", "eps must be a type"),
        ("emit mine.py:pair x=f32[2] -o ./mine.py", "the program's own file"),
        ("emit layer_norm x=x.npy -o x.npy", "a file that holds an input"),
        ("ir layer_norm data.npz -o ./data.npz", "a file that holds an input"),
        ("run rms_norm x=data.npz:x -o data.npz", "a file that holds an input"),
        ("run rms_norm x=x.npy -o loop.npy", "loop.npy"),
        ("run rms_norm x=vast.npy -o y.npy", "vast.npy is not a .npy file"),
        ("run rms_norm encrypted.npz -o y.npy", "is encrypted"),
        ("run rms_norm deflate64.npz -o y.npy", "compression method"),
        ("ir bad.ir", "bad.ir: line 2, column 12"),
        ("ir x.npy", "must be UTF-8"),
        ("ir mine.py", "one of ['pair', 'bad']"),
        ("ir mine.py:bad x=f32[2]", "mine.py:5: NameError"),
        ("emit rms_norm x=f32[8] -o no/folder.py", "no/folder.py"),
        ("run rms_norm x=absent.npy -o y.npy", "absent.npy"),
        ("run rms_norm x=objects.npy -o y.npy", "not a .npy file of numbers"),
        ("run rms_norm x=cut.npy -o y.npy", "not a .npy file of numbers"),
        ("run rms_norm cut.npz -o y.npy", "not a .npz file"),
        ("run rms_norm x=data.npz:z -o y.npy", "it has x, gamma"),
        ("run rms_norm x=f32[8] -o y.npy", "needs an array for x"),
        ("run mine.py:pair x=x.npy -o y.npy", "must end in .npz"),
        ("check rms_norm x=f32[8] --file absent.py", "'absent.py', which is no file"),
        ("check rms_norm x=f32[8] --file broken.py", "SyntaxError"),
        ("check rms_norm x=f32[8] --file x.npy", "cannot load x.npy"),
        ("check rms_norm x=f32[8] --file quits.py", "quits.py:2: SystemExit"),
        ("check rms_norm x=f32[8] --file mine.py", "must define the function rms_norm"),
        ("check rms_norm x=f32[8] --file mine.py --target native", "got --target native"),
        ("bench rms_norm x=f32[N,8] --size M=2", "among ['N']"),
    ],
)
def test_a_mistake_gets_a_message_and_writes_nothing(normc, command, message):
    def files():
        return {path: path.is_file() and path.read_bytes() for path in Path().iterdir()}

    before = files()
    assert message in normc(command, status=2)
    assert files() == before


def test_running_out_of_memory_is_named(normc, monkeypatch):
    monkeypatch.setattr(streaming, "blocks", mock.Mock(side_effect=MemoryError))
    assert "error: out of memory" in normc("run rms_norm x=x.npy -o y.npy", status=2)


@pytest.mark.parametrize("stop", ["SIGTERM", "SIGHUP", "SIGQUIT"])
def test_being_stopped_while_writing_leaves_no_file(stop, tmp_path):
    np.save(tmp_path / "x.npy", X)
    script = f"""
import signal
from normc.cli import command_line, streaming
signal.signal(signal.{stop}, signal.SIG_DFL)
streaming.blocks = lambda *arguments: signal.raise_signal(signal.{stop})
command_line()
"""
    command = [sys.executable, "-c", script, "run", "rms_norm", "x=x.npy", "-o", "y.npy"]
    assert subprocess.run(command, cwd=tmp_path).returncode == 128 + getattr(signal, stop)
    assert [path.name for path in tmp_path.iterdir()] == ["x.npy"]


def test_a_failed_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "kept"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as temporary:
        temporary.write_text("half")
        raise KeyboardInterrupt
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])


def test_derivatives(normc):
    assert "def rms_norm_jvp(x, gamma, tangent_x, *" in normc(
        f"emit rms_norm {TYPES} --jvp --wrt x"
    )
    assert "got 'z'" in normc(f"emit rms_norm {TYPES} --vjp --wrt z", status=2)
    normc("run rms_norm data.npz grad_y=x.npy --vjp -o gradients.npz")
    with np.load("gradients.npz") as gradients:
        np.testing.assert_allclose(gradients["grad_gamma"], (X * nc.rms_norm(X)).sum(0), rtol=1e-5)


def test_bounds(normc):
    np.savez("boxes.npz", x_lo=X, x_hi=X + 0.1, left=X[::-1], right_lo=X, right_hi=X + 1)
    assert "second: greatest width" in normc("bounds layer_norm boxes.npz eps=0.1 -o out.npz")
    box, right = nc.bounds.Box(X, X + 0.1), nc.bounds.Box(X, X + 1)
    expected = nc.bounds.layer_norm(box, X[::-1], right, None, eps=0.1)
    with np.load("out.npz") as found:
        np.testing.assert_allclose(
            [found["value_lo"], found["second_hi"]], [expected.value.lo, expected.second.hi]
        )
    assert "h_value" in normc("bounds mine.py:pair x=x.npy -o out.npz")
    assert "both x_lo and x_hi" in normc("bounds layer_norm x_lo=x.npy -o out.npz", status=2)
    assert "must be positive" in normc("bounds layer_norm x=x.npy eps=0 -o out.npz", status=2)


@pytest.mark.parametrize("program", ["layer_norm", "batch_norm_train"])
@pytest.mark.parametrize(
    "form", [np.asarray, np.asfortranarray, lambda x: x.astype(">f4"), np.int16]
)
def test_run_streams_any_npy(normc, monkeypatch, program, form):
    monkeypatch.setattr(streaming, "_PIECE", 50)
    x = form(normal(9, 4, 8) * 100)
    np.save("big.npy", x)
    normc(f"run {program} x=big.npy -o y.npy")
    np.testing.assert_allclose(np.load("y.npy"), getattr(nc, program)(x), atol=1e-6, strict=True)


def test_progress_shows_on_a_terminal_and_an_interrupt_leaves_nothing(normc, monkeypatch):
    monkeypatch.setattr(streaming, "_PIECE", 8)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "]  75%" in normc("run rms_norm x=x.npy -o y.npy")
    before, calls, call = set(Path().iterdir()), itertools.count(), nc.Kernel.__call__

    def interrupted(*args, **kwargs):
        if next(calls) == 2:
            raise KeyboardInterrupt
        return call(*args, **kwargs)

    monkeypatch.setattr(nc.Kernel, "__call__", interrupted)
    normc("run rms_norm x=x.npy -o z.npy", status=130)
    assert set(Path().iterdir()) == before
