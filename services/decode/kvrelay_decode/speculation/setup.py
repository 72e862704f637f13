"""Makes the speculator that a worker's flags ask for."""

from kvrelay.drafters.dflash import DFlash
from kvrelay.engine.engine import Engine
from kvrelay.engine.settings import DRAFT_TOKENS, EngineSettings
from kvrelay.runtime import host
from kvrelay_decode.scheduler import DecodeScheduler
from kvrelay_decode.speculation.attached import BlockDrafter, StepwiseDrafter
from kvrelay_decode.speculation.draft_model import ModelDrafter
from kvrelay_decode.speculation.ngram import NgramDrafter
from kvrelay_decode.speculation.speculator import Drafter, Speculator


def speculator_for(
    engine: Engine, scheduler: DecodeScheduler, settings: EngineSettings
) -> Speculator | None:
    if not settings.speculate:
        return None
    model: Drafter | None = None
    if isinstance(attached := engine.profile.loader.drafter, DFlash):
        model = BlockDrafter(engine.runner, scheduler, attached.about)
    elif attached:
        model = StepwiseDrafter(engine.runner, engine.context.cache)
    elif engine.profile.draft:
        model = ModelDrafter(engine.profile, engine.runner, engine.context)
        engine.thread.submit(model.runner.warm_up).result()
        host.return_freed_memory()
    return Speculator(scheduler, NgramDrafter(model), settings.speculate_tokens or DRAFT_TOKENS)
