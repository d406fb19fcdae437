import json
import os
import stat
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

import graphdl as gd
from graphdl import checkpoint, nn, optim
from graphdl.optim import lr_scheduler
from support import FIXTURES

pytestmark = pytest.mark.gpu

WORDS, LABELS = np.array([[1, 2], [3, 1], [0, 4]]), np.array([0, 1, 1])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def new_run(seed, hidden=3, rule=optim.Adam, beta=0.9, T_max=10):
    gd.random.seed(seed)
    own = gd.random.Generator(seed + 1)
    layers = nn.EmbeddingBag(6, hidden, sparse=True), nn.Dropout(0.2), nn.Dropout(0.2, own), nn.Linear(hidden, 2)
    opt = rule(nn.Sequential(*layers).parameters(), lr=0.1, betas=(beta, 0.99))
    cosine, plateau = lr_scheduler.CosineAnnealingLR(opt, T_max), lr_scheduler.ReduceLROnPlateau(opt, patience=3)
    return {"net": nn.Sequential(*layers), "opt": opt, "schedules": [cosine, plateau]}


def trainer(objects, run=lambda f: f):
    net, opt, (cosine, plateau) = objects.values()

    @run
    def step():
        loss = nn.cross_entropy(net(WORDS), LABELS)
        loss.backward()
        opt.step()
        return loss

    def train(steps):
        for _ in range(steps):
            step()
            cosine.step()
            plateau.step(1.0)
        return snapshot(objects)

    return train


def snapshot(objects):
    found = checkpoint.variables([objects, gd.random.default_generator])
    return {name: x.numpy().tobytes() for name, x in found.items()}


def test_a_resumed_run_equals_an_unbroken_one(run, path):
    first = new_run(0)
    train = trainer(first, run)
    train(3)
    gd.save(first | {"epoch": np.int64(3), "losses": [0.5, float("inf")]}, path)
    unbroken = train(4)

    second = new_run(5, beta=0.5, T_max=99)
    second["net"].eval()
    train = trainer(second, run)
    train(1)
    assert gd.restore(dict(reversed(second.items())), path) == {"epoch": 3, "losses": [0.5, float("inf")]}
    assert train(4) == unbroken


def test_lbfgs_resumes(path):
    def start():
        w = gd.Variable([-1.2, 1, 0.5])
        opt = optim.LBFGS([w], max_iter=3, history_size=2, line_search_fn="strong_wolfe")

        def closure():
            loss = (gd.exp(w * [1, 2, 3]) + w * w).sum()
            loss.backward()
            return loss

        return {"w": w, "opt": opt}, lambda: opt.step(closure)

    (first, step), (second, resumed) = start(), start()
    step()
    gd.save(first, path)
    gd.restore(second, path)
    assert step().item() == resumed().item() and snapshot(first) == snapshot(second)


@pytest.mark.parametrize("version", range(1, checkpoint.VERSION + 1))
def test_every_version_still_opens(version):
    """The file holds new_run(0) after three steps in evaluation mode, and an LBFGS after one on (w - 1) ** 4."""
    objects, w = new_run(7, beta=0.5, T_max=99), gd.Variable([0.0])
    file = FIXTURES / f"checkpoint-v{version}.safetensors"
    assert gd.restore(objects | {"w": w, "lbfgs": optim.LBFGS([w], history_size=2)}, file) == {"epoch": 3}
    assert objects["opt"].param_groups[0]["betas"] == (0.9, 0.99) and objects["schedules"][0].T_max == 10
    assert w.item() == pytest.approx(0.53571429) and not objects["net"][1].training
    trainer(objects)(2)
    np.testing.assert_allclose(objects["net"][3].bias.numpy(), [-0.015996, 0.282477], atol=1e-5)


def two_weights(rule):
    """Weights a and b, an optimiser of both, and a function that takes a step."""
    net = nn.Module()
    net.a, net.b = gd.Variable([1.0, 2.0]), gd.Variable([3.0])
    opt = optim.Adam(net, lr=0.1) if rule == "adam" else optim.LBFGS(net, max_iter=2, history_size=2)

    def closure():
        loss = (net.a.sum() * net.b.sum()) ** 4 / 1000
        loss.backward()
        return loss

    return {"net": net, "opt": opt}, lambda: opt.step(closure)


@pytest.mark.parametrize("rule", ["adam", "lbfgs"])
def test_a_version_1_optimiser_that_left_frozen_weights_out_resumes(rule):
    """The file holds two_weights(rule) after one step. Weight a was frozen before the optimiser was made."""
    file = FIXTURES / f"checkpoint-v1-frozen-{rule}.safetensors"
    (unbroken, step), (resumed, resumed_step) = two_weights(rule), two_weights(rule)
    with pytest.raises(ValueError, match="1 parameters there and 2 here"):
        gd.restore(resumed, file)
    resumed_step()
    for objects in unbroken, resumed:
        objects["net"].a.requires_grad_(False)
    gd.restore(resumed, file)
    step()
    for thawed in False, True:
        for objects in unbroken, resumed:
            objects["net"].a.requires_grad_(thawed)
        step(), resumed_step()
        for w, expected in zip(resumed["net"].parameters(), unbroken["net"].parameters()):
            np.testing.assert_allclose(w.numpy(), expected.numpy())


@pytest.mark.parametrize("calls", [[["net", "opt"]], [["opt"], ["net"]], [["net"], ["opt"]], [["net"]]])
def test_the_frozen_layers_come_back_with_an_optimiser(path, calls):
    saved, resumed = two_weights("adam")[0], two_weights("adam")[0]
    saved["net"].a.requires_grad_(False)
    resumed["net"].b.requires_grad_(False)
    gd.save(saved, path)
    for keys in calls:
        gd.restore({key: resumed[key] for key in keys}, path)
    expected = [True, False] if calls == [["net"]] else [False, True]
    assert [w.trainable for w in resumed["net"].parameters()] == expected


@pytest.mark.parametrize("order", ["build opt schedule", "build schedule opt", "opt build schedule", "build schedule"])
def test_a_schedule_resumes_in_any_order(path, order):
    def build(opt):
        return [lr_scheduler.LinearLR(opt, 0.1, total_iters=9), lr_scheduler.ReduceLROnPlateau(opt, patience=1)]

    def rates(objects, steps):
        warm_up, plateau = objects["schedule"]
        return [(warm_up.step(), plateau.step(1.0), objects["opt"].lr)[-1] for _ in range(steps)]

    unbroken, resumed = ({"opt": optim.SGD([gd.Variable(0.0)], lr=1)} for _ in range(2))
    unbroken["schedule"] = build(unbroken["opt"])
    rates(unbroken, 3)
    gd.save(unbroken, path)
    for action in order.split():
        if action == "build":
            resumed["schedule"] = build(resumed["opt"])
        else:
            gd.restore({action: resumed[action]}, path)
    assert rates(resumed, 4) == rates(unbroken, 4)


@pytest.mark.parametrize("keys", [["schedule"], ["schedule", "opt"]])
def test_a_schedule_stored_without_rates_as_in_version_1_finds_them(path, keys):
    def build():
        opt = optim.SGD([gd.Variable(0.0)], lr=1)
        return {"opt": opt, "schedule": lr_scheduler.ExponentialLR(opt, 0.5)}

    saved, resumed = build(), build()
    saved["schedule"].step()
    gd.save({key: saved[key] for key in keys}, path)
    header, arrays = checkpoint.read(path, "checkpoint")
    del header["settings"]["state.schedule"]["rates"]
    checkpoint.write(path, "checkpoint", header, arrays)
    gd.restore({"schedule": resumed["schedule"]}, path)
    assert resumed["opt"].lr == 0.5
    with pytest.raises(ValueError, match="together with its optimiser"):  # there are two, and a plateau keeps no rate
        gd.restore({"schedules": new_run(0)["schedules"]}, FIXTURES / "checkpoint-v1.safetensors")


def test_no_flipped_bit_changes_what_is_read(path):
    checkpoint.write(path, "k", {"label": "cat", "n": 12}, {"x": np.arange(6, dtype="i4").reshape(2, 3)})
    whole = path.read_bytes()
    damaged = [whole.replace(b"[2,3]", b"[3,2]"), whole.replace(b"I32", b"F32")]
    damaged += [whole[:i] + bytes([byte ^ 1 << i % 7]) + whole[i + 1 :] for i, byte in enumerate(whole)]
    for content in damaged:
        path.write_bytes(content)
        with pytest.raises(ValueError):
            checkpoint.read(path, "k")


WRITERS = {
    "save": lambda path: gd.save({"epoch": 1}, path),
    "export": lambda path: gd.export_onnx(nn.ReLU(), np.ones((1, 2), "f4"), path),
    "draw": lambda path: (gd.Variable(1.0) * 2).draw(path),
}


@pytest.mark.cpu_only
@pytest.mark.skipif(os.name != "posix", reason="named pipes")
@pytest.mark.parametrize("writer", WRITERS)
def test_no_writer_replaces_a_special_file_or_spoils_an_old_one(writer, tmp_path, monkeypatch):
    pipe, old = tmp_path / "pipe.dot", tmp_path / "old.dot"
    os.mkfifo(pipe)
    with pytest.raises(OSError, match="ordinary file"):
        WRITERS[writer](pipe)
    old.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", lambda descriptor: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        WRITERS[writer](old)
    assert pipe.is_fifo() and old.read_bytes() == b"old" and len(list(tmp_path.iterdir())) == 2


class Pair(nn.Module):
    def __init__(self, *names):
        for name in names:
            setattr(self, name, nn.Dropout() if name == "drop" else nn.Linear(2, 2))
        self.tied = self.a


def test_names_survive_harmless_edits_and_parts_can_be_restored(path):
    net = Pair("a", "b").eval()
    gd.save({"net": net, "opt": optim.Adam(net.parameters())}, path)
    edited = Pair("drop", "b", "a")
    with pytest.raises(ValueError, match="another parameter"):
        gd.restore({"net": edited, "opt": optim.Adam(edited.parameters())}, path)
    gd.restore({"net": edited}, path)
    assert snapshot(edited) == snapshot(net) and not edited.drop.training


def test_one_object_needs_no_dict(path):
    saved, other = nn.Linear(2, 2), nn.Linear(2, 2)
    gd.save(saved, path)
    gd.restore(other, path)
    assert snapshot(other) == snapshot(saved)
    with pytest.raises(ValueError, match="one object"):
        gd.restore({"net": other}, path)


@pytest.mark.parametrize(
    "objects, message",
    [
        (lambda: new_run(1, hidden=4), r"'net.0.weight' is float32 \(6, 3\) there and float32 \(6, 4\) here"),
        (lambda: new_run(1, rule=optim.AdamW), "Adam there and AdamW here"),
        (lambda: new_run(1) | {"extra": nn.Linear(1, 1)}, "'extra' was asked for"),
        (lambda: {"net": new_run(1)["net"][:3]}, "no place for 'net.3.bias' and 1 more"),
        (lambda: {"net": new_run(1)["net"].append(nn.PReLU())}, "lacks 'net.4.weight'"),
    ],
)
def test_a_file_that_does_not_fit_changes_nothing(path, objects, message):
    saved = new_run(0)
    saved["net"].eval()
    gd.save(saved, path)
    objects = objects()
    before = snapshot(objects)
    with pytest.raises(ValueError, match=message):
        gd.restore(objects, path)
    assert snapshot(objects) == before and objects["net"].training


def test_a_bad_file_changes_nothing(path):
    gd.save(new_run(0), path)
    whole, objects = path.read_bytes(), new_run(1)
    before = snapshot(objects)

    def with_metadata(text):
        return safetensors.numpy.save({"x": np.zeros(1)}, text and {"graphdl": text})

    cases = [(whole[:size], "truncated") for size in (0, 5, 200, len(whole) - 1)] + [
        (b"a,b\n1,2\n" * 9, "not a graphdl file"),
        (with_metadata(None), "not a graphdl file"),
        (with_metadata("{"), "damaged"),
        (with_metadata(json.dumps({"version": 99})), "version 99.*upgrade"),
        (whole[:-1] + bytes([whole[-1] ^ 1]), "damaged"),
    ]
    for content, message in cases:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            gd.restore(objects, path)
    checkpoint.write(path, "model", {}, {})
    with pytest.raises(ValueError, match="kind 'model'"):
        gd.restore(objects, path)
    with pytest.raises(FileNotFoundError):
        gd.restore(objects, path.with_name("other"))
    assert snapshot(objects) == before


def test_what_cannot_be_stored_is_refused(path):
    for entry in (np.ones(2), gd.ones(2), {1: 2}, [nn.ReLU(), 3], object()):
        with pytest.raises(TypeError, match="cannot store"):
            gd.save({"x": entry}, path)
    with pytest.raises(TypeError, match=r"the key 7 of 'x\.words'"):
        gd.save({"x": {"words": {7: "a"}}}, path)
    with pytest.raises(TypeError, match="objects first"):
        gd.save(path, {})
    with pytest.raises(TypeError, match="'labels'"):
        checkpoint.write(path, "model", {}, {"labels": np.array(["a"])})
    with pytest.raises(FileNotFoundError, match="folder"):
        gd.save({}, path / "x")
    assert not list(path.parent.iterdir())


def test_arrays_of_any_layout_come_back(path):
    grid = np.arange(6.0).reshape(2, 3)
    arrays = {
        "T": grid.T,
        "big": grid.astype(">f4"),
        "none": grid[:0],
        "one": np.array(True),
        "many": np.broadcast_to(1, 3),
    }
    checkpoint.write(path, "test", {"név": [np.float32(0.5), None]}, arrays)
    header, found = checkpoint.read(path, "test")
    assert header == {"név": [0.5, None]} and found.keys() == arrays.keys()
    assert all(np.array_equal(found[name], x) for name, x in arrays.items())


@pytest.mark.skipif(os.name != "posix", reason="POSIX permissions and links")
def test_permissions_and_links_are_as_for_any_file(path):
    ordinary, link = path.with_name("ordinary"), path.with_name("link")
    ordinary.touch()
    gd.save({"epoch": 1}, path)
    assert path.stat().st_mode == ordinary.stat().st_mode
    path.chmod(0o600)
    link.symlink_to(path)
    gd.save({"epoch": 2}, link)
    assert gd.restore({}, path) == {"epoch": 2} and stat.S_IMODE(path.stat().st_mode) == 0o600


def test_a_save_that_fails_or_dies_leaves_the_old_file(path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    gd.save({"epoch": 1}, path)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", full_disk)
        gd.save({"epoch": 2}, path)
    assert list(path.parent.iterdir()) == [path]
    dying = "import os, sys, graphdl as gd; os.fsync = lambda _: os._exit(9); gd.save({'epoch': 3}, sys.argv[1])"
    assert subprocess.run([sys.executable, "-c", dying, path]).returncode == 9
    assert gd.restore({}, path) == {"epoch": 1}
