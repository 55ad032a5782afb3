"""The errors of one failure, and the root cause among them."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from mmoom.diagnose.allocator import Reading
from mmoom.diagnose.arithmetic import judge
from mmoom.diagnose.findings import Finding
from mmoom.diagnose.loss_curves import first_at
from mmoom.diagnose.places import Place, at_place, place_of
from mmoom.diagnose.remedies import FIND_THE_NAN
from mmoom.diagnose.signatures.base import Rank, Signature
from mmoom.diagnose.signatures.exceptions import Raised
from mmoom.diagnose.signatures.memory import BARE_CUDA
from mmoom.diagnose.signatures.own import MEMORY_STOP
from mmoom.diagnose.text import Site


@dataclass
class Failure:
    """The errors between two signs of healthy training, taken as one failure."""

    readings: dict[str, tuple[Reading, Site]] = field(default_factory=dict)
    known: dict[Signature, Site] = field(default_factory=dict)
    exception: Raised | None = None
    second_hand: str | None = None
    first_bad_loss: Site | None = None

    @property
    def is_first_hand(self) -> bool:
        known = any(signature.rank < Rank.AFTERMATH for signature in self.known)
        return bool(known or self.readings or self.exception or self.first_bad_loss)

    @property
    def has_figures(self) -> bool:
        return any(reading.total for reading, _ in self.readings.values())

    @property
    def bare_error_place(self) -> Place | None:
        site = self.known.get(BARE_CUDA)
        return place_of(site.before) if site else None

    def findings(self) -> list[Finding]:
        ranks = [signature.rank for signature in self.known]
        if Rank.SIGNAL in ranks and Rank.KILLED in ranks[ranks.index(Rank.SIGNAL) :]:
            ranks.remove(Rank.KILLED)  # SIGKILL follows a signal that a process was slow to obey
        ranks += [Rank.SPECIFIC] if self.readings else []
        ranks += [Rank.EXCEPTION] if self.exception else []
        ranks += [Rank.AFTERMATH] if self.second_hand else []
        best = min(ranks, default=Rank.AFTERMATH)

        found = self._device_findings()
        for signature, site in self.known.items():
            # The allocator's figures say more than our stop, which quotes them.
            if signature.rank == best and not (signature is MEMORY_STOP and self.readings):
                found += signature.findings(site)
        if self.first_bad_loss and not any(item.cause == 'non-finite' for item in found):
            reason = f'The log shows a loss that is NaN or infinite{first_at(self.first_bad_loss)}.'
            found.append(Finding('non-finite', reason, FIND_THE_NAN, certain=True))
        if best == Rank.EXCEPTION and self.exception:
            found.append(self.exception.finding(after_bad_loss=bool(found)))
        if not found and self.second_hand:
            reason = f'"{self.second_hand}" reports that another process failed, but not why.'
            found.append(Finding(None, reason, ("Pass the whole log, with every rank's output.",)))
        return found

    def _device_findings(self) -> list[Finding]:
        """Ranks that failed for the same cause share one finding."""
        alike: dict[str | None, list[tuple[str, Finding]]] = {}
        for device, (reading, site) in sorted(self.readings.items()):
            for finding in judge(reading):
                if finding.cause is None and not reading.total and self.has_figures:
                    continue
                placed = at_place(finding, place_of(site.before))
                alike.setdefault(finding.cause, []).append((device, placed))
        found = []
        for (_, first), *rest in alike.values():
            also = f' Likewise {", ".join(device for device, _ in rest)}.' if rest else ''
            found.append(replace(first, reason=first.reason + also))
        return found
