"""The steps before any worker loads, which opening a model and planning one share."""

import logging
import os
import tempfile
from contextlib import aclosing
from pathlib import Path

from strata._model import MemoryPlan
from strata._options import EngineOptions
from strata._tasks import in_thread
from strata._upstream import UpstreamVariables, note_unneeded
from strata.devices import fault_routing
from strata.engine.opening.loading import ResolvedModel, resolve_model
from strata.engine.opening.sizing import with_size
from strata.engine.profiles.learning import Learner, NamedProfiles
from strata.engine.workers.launcher import Launcher, launch_for, survey
from strata.engine.workers.split import launches_for
from strata.estimate.machines import NamedMachine

logger = logging.getLogger(__name__)


async def plan(
    options: EngineOptions, machine: NamedMachine | None = None
) -> tuple[ResolvedModel, MemoryPlan]:
    """Plans for this machine or a named one. Of files that are not cached, only headers are fetched."""
    with tempfile.TemporaryDirectory(prefix="strata-plan-", ignore_cleanup_errors=True) as hollow:
        resolved, launcher, _ = await prepare(options, machine, Path(hollow))
        async with aclosing(launcher):
            return resolved, await launcher.plan()


async def prepare(
    options: EngineOptions, machine: NamedMachine | None = None, hollow: Path | None = None
) -> tuple[ResolvedModel, Launcher, Learner]:
    """Finds the model and its expert profile, and divides the model into stages."""
    # These come first, since a slip should not cost a download.
    UpstreamVariables.read(os.environ)
    faults = fault_routing()
    named = await in_thread(lambda: NamedProfiles.checked(options))
    if not options.verifies_drafts and (options.spec_min_p or not isinstance(options.mtp, bool)):
        logger.warning(
            "a window of %d has no room for drafts, so their other options do nothing", options.spec
        )

    resolved = await resolve_model(await with_size(options, machine), hollow)
    learner = await in_thread(lambda: Learner.begin(named, resolved))
    if options.max_context is not None and options.max_context > resolved.trained_context:
        logger.warning(
            "the context of %d tokens is longer than the %d that the model was trained for, rope "
            "scaling included; expect poor answers beyond that, or raise the rope scale",
            options.max_context,
            resolved.trained_context,
        )
    note_unneeded(os.environ)

    launches = [launch_for(options, resolved, machine)]
    if options.split:
        cards = (await survey(options, machine)).cards
        launches = launches_for(launches[0], options.split, cards, resolved.layer_bytes)
    return resolved, Launcher(launches, learner, resolved, faults), learner
