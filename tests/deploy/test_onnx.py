"""Exports to ONNX of models that take arrays, and the operators that those are made of."""

import json
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cbm_jax import ConceptData, fit

onnxruntime = pytest.importorskip("onnxruntime")

from cbm_jax.deploy import lowering  # noqa: E402
from cbm_jax.deploy.graph import Graph, tensor  # noqa: E402


@pytest.fixture
def exported(cbm, tmp_path, monkeypatch):
    """Returns the file's metadata, and a function from a row of features to its outputs."""
    monkeypatch.chdir(tmp_path)

    def call(model, *options):
        model.save("run")
        cbm("export", "run", "--onnx", "--out", "exported", *options)
        session = onnxruntime.InferenceSession("exported/model.onnx")
        about = session.get_modelmeta().custom_metadata_map

        def run(row):
            found = session.run(None, {"features": row[None]})
            return {o.name: each[0] for o, each in zip(session.get_outputs(), found, strict=True)}

        return {key: json.loads(text) for key, text in about.items()}, run

    return call


@pytest.fixture(scope="module")
def model(planted_data):
    return fit(planted_data, "supervised", nec=(2, 3), epochs=3)


def test_the_chosen_head_gives_the_librarys_reasons(exported, cbm, model, planted):
    about, run = exported(model, "--nec", 2)
    X = np.vstack([planted["X_test"][:7], -planted["X_test"][:1]])
    for row, why in zip(X, model.explain(X, 2), strict=True):
        label = (found := run(row))["decision"]
        assert about["classes"][label] == why.label
        assert found["probabilities"][label] == pytest.approx(why.probability, abs=1e-5)
        assert found["unfamiliar"] == why.unfamiliar
        terms = dict(zip(about["concepts"], found["contributions"][label], strict=True))
        assert [terms[r.concept] for r in why.reasons] == pytest.approx(
            [r.contribution for r in why.reasons], abs=1e-5
        )
        totals = found["contributions"].sum(axis=1) + about["bias"]
        np.testing.assert_allclose(totals, found["logits"], atol=1e-5)
    assert why.unfamiliar
    cbm("verify", "exported")
    assert "--overwrite" in cbm("export", "run", "--onnx", "--out", "exported", status=2).err
    assert "goes with --onnx" in cbm("export", "run", "--nec", 2, "--out", "b", status=2).err


def test_groups_and_thresholds_give_the_same_labels(exported, planted):
    X, C = planted["X_train"], planted["C_train"]
    values = np.column_stack([np.eye(4)[planted["y_train"]], C[:, :2]])
    groups = {"kind": [f"concept {k}" for k in (2, 0, 1, 3)]}
    data = ConceptData(labels=C[:, :3], features=X, concept_labels=values, concept_groups=groups)
    model = fit(data, "supervised", nec=2, epochs=3)
    _, run = exported(model)
    np.testing.assert_array_equal([run(row)["decision"] for row in X[:50]], model.predict(X[:50]))


@pytest.mark.parametrize(
    ("operator", "message"), [("Add", "other .* than the library"), (None, "operation 'sub'")]
)
def test_a_wrong_or_missing_rule_writes_nothing(
    cbm, model, tmp_path, monkeypatch, operator, message
):
    rules = {name: kind for name, kind in (lowering._SAME | {"sub": operator}).items() if kind}
    monkeypatch.setattr(lowering, "_SAME", rules)
    model.save(tmp_path / "run")
    refusal = cbm("export", tmp_path / "run", "--onnx", "--out", tmp_path / "out", status=2).err
    assert re.search(message, refusal)
    assert not Path(tmp_path / "out").exists()


def test_the_rules_give_what_jax_gives():
    def function(x):
        at = x.argmin(axis=1)
        return [
            jnp.take_along_axis(x, at[:, None], axis=1),
            x[at % 3, 1:3],
            jnp.einsum("abc,adb->dca", x.reshape(3, 2, 2), jnp.stack([x[:, :2], x[:, 2:]], 1)),
            jnp.pad(x[::-1, ::2], 1, constant_values=7).at[0, 1:3].set(x[0, :2]),
            jnp.select([x > 1, x < 0], [1, 2]),
            jnp.where(x > 0, x > 1, x != x[0]).any(axis=0) & jnp.isfinite(1 / (at - 1.0)).all(),
            jax.nn.gelu(x, approximate=False) + jax.nn.elu(x) + jax.nn.softplus(x) + x**3,
            jax.nn.standardize(x),
            *jnp.split(x, 2, axis=1),
        ]

    x, graph = np.float32(np.random.default_rng(0).normal(size=(3, 4))), Graph()
    outputs = {f"y{at}": each for at, each in enumerate(lowering.lower(graph, function, x, "x"))}
    converted = graph.model([tensor("x", x.dtype, x.shape)], outputs).SerializeToString()
    found = onnxruntime.InferenceSession(converted).run(None, {"x": x})
    for ours, theirs in zip(found, jax.jit(function)(x), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5, strict=True)
