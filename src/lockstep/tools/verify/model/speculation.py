"""The axes of speculation, with each of the drafters."""

from msgspec.structs import replace

from lockstep.engine.plan import Backend, Plan
from lockstep.engine.request import TokenScore
from lockstep.engine.speculation.draft_model import DraftModel
from lockstep.engine.speculation.lookup import PromptLookup
from lockstep.engine.speculation.own_copy import OwnCopy
from lockstep.engine.speculation.policy import Drafter
from lockstep.loading.drafters import load_drafter, own_copy
from lockstep.tools.verify.model.cases import is_sampled
from lockstep.tools.verify.model.rig import Results, require_pages, smaller_cache
from lockstep.tools.verify.model.subject import Subject
from lockstep.tools.verify.rows import Trial

_SPOILED_EVERY = 5
_CLAIMED_ROUND_COST = 0.05  # that of a small model, or the engine would hardly draft


def prompt_lookup(subject: Subject) -> Trial:
    cases = subject.cases
    rig = subject.rig(drafter=PromptLookup())
    return _trial(subject, rig.one_by_one([cases.refrain_greedy, cases.refrain_sampled]), "")


def draft_model(subject: Subject) -> Trial:
    cases, backend, options = subject.cases, subject.backend, subject.options
    requests = [cases.greedy, cases.sampled]
    if name := options.draft_model or (backend.graph.mtp and "its MTP layer"):
        rig = subject.rig(drafter=load_drafter(subject.model, backend, options))
        return _trial(subject, rig.one_by_one(requests), f"by {name}: ")
    if copy := own_copy(backend):
        drafter: Drafter = OwnCopy(
            copy._replace(reads=_CLAIMED_ROUND_COST, reads_per_key=0, patience=0)
        )
        return _trial(
            subject, subject.rig(drafter=drafter).one_by_one(requests), "by its q4 copy: "
        )
    size = max(backend.cache.count_pages(len(x.prompt) + x.max_tokens) for x in requests)
    require_pages(backend, 2 * size)
    drafter = DraftModel(_Understudy(backend, size), subject.model.max_context, _CLAIMED_ROUND_COST)
    rig = subject.rig(num_pages=size, drafter=drafter)
    return _trial(subject, rig.one_by_one(requests), "by the model itself: ")


def _trial(subject: Subject, results: Results, source: str) -> Trial:
    greedy, sampled = (
        sum(outcome.num_accepted for request, outcome in results if is_sampled(request) == kind)
        for kind in (False, True)
    )
    num_rejected = sum(outcome.num_drafted for _, outcome in results) - greedy - sampled
    evidence = f"{source}{greedy} greedy and {sampled} sampled drafts kept, {num_rejected} not"
    return Trial(subject.pairs(results), evidence, greedy > 0 and sampled > 0)


class _Understudy:
    """The model as its own draft model, on the pages after the engine's, and wrong now and then."""

    def __init__(self, backend: Backend, num_pages: int) -> None:
        self._backend = backend
        self.cache, self.costs = smaller_cache(backend, num_pages), backend.costs

    def run(self, plan: Plan) -> list[TokenScore]:
        offset, first_slot = self.cache.num_pages, self.cache.num_states
        segments = [
            replace(s, pages=[[page + offset for page in table] for table in s.pages])
            for s in plan.segments
        ]
        copies = [(source + offset, target + offset) for source, target in plan.page_copies]
        state_copies = [(a + first_slot, b + first_slot) for a, b in plan.state_copies]
        for segment in segments:
            if use := segment.state:
                snapshots = [(position, slot + first_slot) for position, slot in use.snapshots]
                segment.state = use._replace(slot=use.slot + first_slot, snapshots=snapshots)
        picks = self._backend.run(Plan(segments, copies, state_copies))
        return [
            pick if s.stop % _SPOILED_EVERY else pick._replace(token_id=int(pick.token_id == 0))
            for s, pick in zip((s for s in segments if s.sampling), picks, strict=True)
        ]
