"""The native kernels against XLA's, and what the accelerator's path asks of the host."""

import runpy
from collections import Counter
from dataclasses import replace

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import SHARED, blobs, judge, needs_shared

import cbm_jax as cbm
from cbm_jax import devices
from cbm_jax.data.table import Table
from cbm_jax.solver import device_rounds
from cbm_jax.solver.native import build, library, passes
from cbm_jax.solver.native.passes import NativePasses
from cbm_jax.solver.solution import Params
from cbm_jax.solver.training_set import Options, TrainingSet
from cbm_jax.solver.working_set import WorkingSet
from cbm_jax.solver.xla_passes import XlaPasses


def shared_tool(name, function):
    return runpy.run_path(SHARED / "tools" / f"{name}.py")[function]


@pytest.mark.parametrize("kernels", library.available())
@pytest.mark.parametrize(
    ("rows", "concepts", "classes", "multilabel"),
    [(7, 1, 2, False), (129, 13, 17, False), (2051, 67, 35, False), (131, 11, 3, True)],
)
def test_native_passes_are_xlas(monkeypatch, kernels, rows, concepts, classes, multilabel):
    monkeypatch.setenv("CBM_JAX_KERNELS", kernels)
    monkeypatch.setattr(passes, "_LEAST_ROUNDED_ELEMENTS", 0)
    rng = np.random.default_rng(0)
    y = np.arange(rows) % classes
    if multilabel:
        y = rng.choice([0, 1, 0.3, np.nan], (rows, classes))
    options = Options(multilabel=multilabel, sample_weight=rng.random(rows))
    data = TrainingSet.of(rng.normal(1, 2, (rows, concepts)).astype(np.float32), y, options)
    weight = rng.normal(size=(classes, concepts)) * (rng.random((classes, concepts)) < 0.3)
    weight[0, 0] = 1
    params = Params(weight.astype(np.float32), rng.normal(size=classes).astype(np.float32))
    members = rng.random(weight.shape).argsort(axis=1).astype(np.int32)
    chosen = WorkingSet(members, rng.integers(1, concepts + 1, classes, np.int32), concepts)
    on_slots = chosen.gather(params)

    native, xla = NativePasses(data), XlaPasses(data)
    for ours, theirs in [
        (native.dense(params), xla.dense(params)),
        (native.on_slots(chosen, on_slots), xla.on_slots(chosen, on_slots)),
        (native.moments(chosen, on_slots, 64)[0].mass, xla.moments(chosen, on_slots, 64)[0].mass),
        (native.moments(chosen, on_slots, 64)[1], xla.on_slots(chosen, on_slots)),
    ]:
        for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
            np.testing.assert_allclose(a, b, rtol=2e-5, atol=2e-6)

    centred = data.table.to_array() - data.centre
    rounded = replace(data, table=Table.of(centred.astype(jnp.bfloat16)), centre=0 * data.centre)
    theirs = XlaPasses(rounded).on_slots(chosen, on_slots)
    assert native.over_rounded_rows(chosen, 1000 * on_slots + 100) is None
    ours = native.over_rounded_rows(chosen, on_slots / 100).on_slots(chosen, on_slots)
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(a, b, rtol=2e-5, atol=2e-6)


@pytest.mark.skipif(not library.available(), reason="the native kernels are not built")
def test_a_signal_in_digits_that_rounded_rows_lack_is_found(monkeypatch):
    monkeypatch.setenv("CBM_JAX_SOLVER", "cpu")
    monkeypatch.setattr(passes, "_LEAST_ROUNDED_ELEMENTS", 0)
    shared, signal, noise = np.random.default_rng(0).normal(size=(3, 2000))
    X, y = np.column_stack([shared, shared + 0.003 * signal]).astype(np.float32), signal > noise / 2
    (head,) = cbm.elastic_net_path(X, y, [3e-4], l1_ratio=1)
    assert judge(X, y, head).kkt <= 0.01
    assert (head.predict(X) == y).mean() > 0.8


@pytest.mark.parametrize("kernels", library.available())
def test_each_native_build_solves_to_the_certificate(monkeypatch, kernels):
    monkeypatch.setenv("CBM_JAX_KERNELS", kernels)
    monkeypatch.setattr(passes, "_LEAST_ROUNDED_ELEMENTS", 0)
    X, y = blobs(rows=2111, concepts=53, classes=19)
    for head in cbm.elastic_net_path(X, y, [0.02, 0.002]):
        assert judge(X, y, head).kkt <= 0.01


def test_without_a_compiler_nothing_is_built_and_xla_is_used(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("CC", str(tmp_path / "absent"))
    assert build.build(tmp_path) == []
    assert "were not built" in capsys.readouterr().err
    monkeypatch.setattr(library, "SOURCE", tmp_path / "kernels.c")
    assert library.chosen() is None
    assert "C compiler" in library.describe()
    library.announce_if_not_built.cache_clear()
    for _ in range(2):
        cbm.elastic_net_path(*blobs(), [0.1])
    assert capsys.readouterr().err.count("-m cbm_jax.solver.native.build") == 1


def test_the_version_names_the_kernels(cbm, monkeypatch):
    assert library.describe() in cbm("--version").out
    monkeypatch.setenv("CBM_JAX_KERNELS", "xla")
    assert "CPU kernels: XLA" in cbm("--version").out


@pytest.mark.parametrize("variable", ["CBM_JAX_SOLVER", "CBM_JAX_KERNELS"])
def test_an_unknown_choice_is_refused(monkeypatch, variable):
    monkeypatch.setenv("CBM_JAX_SOLVER", "cpu")
    monkeypatch.setenv(variable, "fast")
    with pytest.raises(cbm.CbmError, match=f"{variable} is 'fast'"):
        cbm.elastic_net_path(*blobs(), [0.1])


def primitives(jaxpr):
    for equation in jaxpr.eqns:
        yield equation.primitive.name
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from primitives(inner)


@pytest.fixture
def device_calls(monkeypatch):
    """Counts the compiled calls of the accelerator's path, and keeps a round's arguments."""
    monkeypatch.setenv("CBM_JAX_SOLVER", "accelerator")
    calls = Counter()

    def count(name):
        def counted(*arguments):
            calls[name] += 1
            counted.arguments = arguments
            return counted.function(*arguments)

        counted.function = getattr(device_rounds, name)
        monkeypatch.setattr(device_rounds, name, counted)

    for name in ("rounded_rows", "exact_pass", "one_round"):
        count(name)
    return calls


def test_a_round_calls_no_python_and_copies_neither_its_logits_nor_a_jax_array(device_calls):
    X, y = blobs()
    on_device = jnp.asarray(X)
    (head,) = cbm.elastic_net_path(on_device, y, [0.01])
    assert judge(X, y, head).kkt <= 0.01
    arguments = device_rounds.one_round.arguments
    found = set(primitives(device_rounds.one_round.function.trace(*arguments).jaxpr.jaxpr))
    assert "while" in found
    # XLA copies what passes through a conditional. `scripts/compile_for_h100.py` shows its copies.
    assert not {"cond", "pure_callback", "io_callback"} & found
    if devices.mesh().size == 1:
        assert arguments[2].X.unsafe_buffer_pointer() == on_device.unsafe_buffer_pointer()


def test_the_accelerator_certifies_float32_far_from_zero_without_the_host(monkeypatch):
    monkeypatch.setenv("CBM_JAX_SOLVER", "accelerator")
    monkeypatch.delattr(TrainingSet, "derivatives_in_float64")
    (X, y), weights = blobs(), np.random.default_rng(0).random(600)
    (head,) = cbm.elastic_net_path(X + 5000, y, [0.01], sample_weight=weights)
    assert head.converged
    assert head.kkt == pytest.approx(judge(X + 5000, y, head, weights=weights).kkt, abs=1e-5)


@needs_shared
@pytest.mark.slow
def test_six_heads_take_few_calls_and_few_full_precision_passes(device_calls):
    data = shared_tool("problems", "load")("small")
    X, y = data["X_train"], data["y_train"]
    heads = cbm.fit_at_nec(X, y)
    assert len(heads) == 6
    assert all(head.converged for head in heads.values())
    assert device_calls.total() <= 50
    assert device_calls["one_round"] + device_calls["exact_pass"] <= 40  # a round ends with one


@needs_shared
@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "name"),
    [("cpu", "small"), ("cpu", "full"), ("cpu", "random"), ("accelerator", "small")],
)
def test_reference_solutions_on_cifar_100(monkeypatch, path, name):
    monkeypatch.setenv("CBM_JAX_SOLVER", path)
    objectives = {
        "small": {0.0014742715: 1.372166, 0.000407539664: 0.901564},
        "full": {0.000743948531: 1.228374, 0.00020565312: 1.037168},
        "random": {0.0107956921: 4.385795},
    }[name]
    data, certify = shared_tool("problems", "load")(name), shared_tool("certify", "certify")
    for head in cbm.elastic_net_path(data["X_train"], data["y_train"], objectives):
        verdict = certify(data["X_train"], data["y_train"], head.weight, head.bias, head.lam)
        assert verdict.kkt <= 0.01
        assert verdict.objective == pytest.approx(objectives[head.lam], abs=2e-5)
