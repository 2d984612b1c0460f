"""Plans against sums done by hand, and against the models and arrays that training would hold."""

import io
from contextlib import redirect_stdout
from types import SimpleNamespace

import jax
import pytest

from cbm_jax import CbmWarning, devices
from cbm_jax.analyses.plan import compiler, tpu
from cbm_jax.analyses.plan.compiler import stand_in
from cbm_jax.analyses.plan.hardware import Machine
from cbm_jax.analyses.plan.planning import make_plan
from cbm_jax.analyses.plan.workload import Workload, sizes_in
from cbm_jax.io.store.store import Store
from cbm_jax.runs.reopening import SAMPLE_STORE
from cbm_jax.training.steps import resident_bytes, split

IMAGENET = {"rows": 1_281_167, "concepts": 4500, "classes": 1000}


def stages(device, **sizes):
    plan = make_plan(Workload(**sizes), Machine.named(device), use_compiler=False)
    return {stage.name: stage for stage in plan.stages}


def test_the_counts_are_those_of_the_real_models():
    sizes = {"features": 64, "hidden_layers": 1, "patches": 4, "token_grid": 3, "parts": 5}
    work = Workload(rows=2000, other_rows=500, crops=100, concepts=16, classes=7, **sizes)
    trainings = list(work.trainings())
    assert len(trainings) == 3
    for training in trainings:
        job = stand_in(work, training)
        assert training.parameters == sum(a.size for a in jax.tree.leaves(split(job.model)[1]))
        held = resident_bytes(job, work.rows, device_count=1)
        assert training.stored_rows * training.row_bytes == pytest.approx(held, rel=0.001)


def test_imagenets_heads_by_hand():
    heads = stages("H100", **IMAGENET)["sparse heads"]
    # 23.1 GB of scores in float32, 11.5 in bfloat16, and 5.1 for each of two sets of logits.
    assert (heads.data, heads.bytes_a_chip) == ("resident", pytest.approx(44.8e9, rel=0.01))
    # A pass is 23.1 TFLOP: 30 at 67 TFLOP/s, and 200 at 989.
    assert heads.least_seconds == pytest.approx(10.3 + 4.7, rel=0.01)
    shared = stages("h100-8", **IMAGENET)["sparse heads"]
    assert shared.least_seconds == pytest.approx(heads.least_seconds / 8, rel=0.001)
    assert stages("v5e", **IMAGENET)["sparse heads"].data == "streamed"


def test_small_batches_wait_for_memory_and_large_ones_for_arithmetic():
    def seconds(**changes):
        sizes = IMAGENET | {"features": 2048, "epochs": 1} | changes
        return stages("h100", **sizes)["concept layer"].least_seconds

    # 40,037 steps that each move 24 bytes for 9.2M parameters, at 3.35 TB/s.
    assert seconds() == seconds(precision="bfloat16") == pytest.approx(2.64, rel=0.01)
    # 47.2 TFLOP an epoch, at 67 TFLOP/s.
    assert seconds(batch_size=4096, precision="float32") == pytest.approx(0.705, rel=0.01)


def test_a_store_gives_its_own_sizes(cbm, planted_store):
    sizes = {"rows": 360, "other_rows": 240, "concepts": 12, "classes": 4, "features": 16}
    assert sizes_in(Store(planted_store)) == sizes | {"itemsize": 4}
    printed = cbm("plan", "--device", "a100", "--store", SAMPLE_STORE).out
    for words in ("concept layer", "located layer", "gates", "(estimate)", "It fits in the 60"):
        assert words in printed


def test_weights_that_no_chip_can_hold_do_not_fit(cbm):
    shape = ("--shape", "50,000 × 30,000 × 10", "--hidden-layers", 1, "--no-compiler")
    printed = " ".join(cbm("plan", "--device", "v5e-8", *shape).out.split())
    assert "It does not fit" in printed
    assert "too little for the concept layer." in printed


@pytest.mark.slow
def test_the_estimates_are_near_the_counts_of_a_compiler(monkeypatch):
    """The CPU's compiler stands in for the TPU's, and this process for the one that runs it."""

    def run(command, **_):
        with redirect_stdout(io.StringIO()) as printed:
            compiler.print_counts(command[-1])
        return SimpleNamespace(stdout=printed.getvalue())

    sizes = {"rows": 400_000, "concepts": 300, "classes": 10, "features": 512}
    estimated = stages("v5e", **sizes)
    monkeypatch.setattr(tpu, "has_compiler", lambda: True)
    monkeypatch.setattr(compiler, "tpu_mesh", lambda machine: devices.mesh())
    monkeypatch.setattr(compiler, "subprocess", SimpleNamespace(run=run))
    for stage in make_plan(Workload(**sizes), Machine.named("v5e")).stages:
        assert stage.counted_by == "compiler"
        # A CPU has no bfloat16 products, so its compiler widens that copy of the scores again.
        widened = 4 * sizes["rows"] * sizes["concepts"] * (stage.name == "sparse heads")
        expected = estimated[stage.name].bytes_a_chip + widened
        assert stage.bytes_a_chip == pytest.approx(expected, rel=0.25)


def test_a_compiler_that_fails_leaves_the_estimates(monkeypatch):
    monkeypatch.setattr(tpu, "has_compiler", lambda: True)
    monkeypatch.setattr("sys.executable", "false")
    with pytest.warns(CbmWarning, match="no figure for the sparse heads: exit status 1"):
        plan = make_plan(Workload(**IMAGENET), Machine.named("v5e-8"))
    assert [stage.counted_by for stage in plan.stages] == ["estimate"]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--device t4 --shape 9x9x9", "no figures for the device 't4'"),
        ("--device v5e-3 --shape 9x9x9", "chips, not 3"),
        ("--device h100", "Give either --store"),
        ("--device h100 --shape 9x9", "rows, concepts and classes"),
        ("--device h100 --shape 9x9x1", "two classes"),
        ("--device h100 --shape 9x9x9 --precision half", "--precision takes"),
    ],
)
def test_mistakes_are_named(cbm, args, message):
    assert message in cbm("plan", *args.split(), status=2).err
