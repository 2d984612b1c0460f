"""Trees of host arrays in Orbax folders, which one host reads or writes without the others."""

from pathlib import Path
from typing import Any

import jax

from cbm_jax.errors import CbmError


def save_tree(folder: Path, tree: Any) -> None:
    """The folder appears by a rename, so it is whole or absent."""
    # The newer `v1.save` waits for every host, whichever are named as active.
    import orbax.checkpoint as ocp

    host = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=host, active_processes={host})
    # Weights hardly shrink, and compressing them takes seconds.
    state = ocp.PyTreeCheckpointHandler(use_compression=False, multiprocessing_options=alone)
    registry = ocp.handlers.create_default_handler_registry(state=state)
    handler = ocp.CompositeCheckpointHandler(
        handler_registry=registry,
        composite_options=ocp.CompositeOptions(multiprocessing_options=alone),
    )
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with ocp.Checkpointer(handler, multiprocessing_options=alone) as checkpointer:
            checkpointer.save(folder.resolve(), ocp.args.Composite(state=ocp.args.PyTreeSave(tree)))
    except (OSError, ValueError) as error:
        cause = " ".join(str(error).split())[:200]
        raise CbmError(f"Cannot write to {folder.parent} ({cause}). Is the disk full?") from error


def load_tree(folder: Path) -> Any:
    from orbax.checkpoint import v1 as ocp

    context = ocp.Context()
    context.multiprocessing.primary_host = jax.process_index()
    context.multiprocessing.active_processes = {jax.process_index()}
    with context:
        return ocp.load(folder.resolve())
