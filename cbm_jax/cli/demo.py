"""`cbm demo`."""

from pathlib import Path

from cbm_jax.cli import options as o


def demo(
    out: o.Out = Path("runs/demo"),
    method: o.Method = None,
    changes: o.Changes = None,
    overwrite: o.Overwrite = False,
) -> None:
    """Train, test and explain on the built-in sample, offline."""
    from cbm_jax import load
    from cbm_jax.pipeline import fill, runs
    from cbm_jax.report.tables import anec_table, explanation_table

    config = o.configure(None, changes, store=runs.SAMPLE_STORE, out=out, method=method)
    metrics = runs.run(config, overwrite)
    o.show("1,000 Fashion-MNIST images, with concepts model-labelled by OWL-ViT\n")
    o.show(anec_table(metrics))

    sources = fill.stored_sources(config)
    test = config.trial(sources).dataset.test
    (explanation,) = load(config.required("out")).explain(test.features.take(range(1)))
    o.show("")
    o.show(explanation_table(sources.store.rows["id"][test.rows[0]].as_py(), explanation))
    o.show(f"\nThe run is in {config.out}")
